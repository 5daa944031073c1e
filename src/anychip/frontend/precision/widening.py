"""Bring back to f32 the parts of a 16-bit graph that `sensitivity` finds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from anychip.frontend.fx.editing import Editor, fake_mode, value_of
from anychip.frontend.guards.faults import Faults
from anychip.frontend.precision.sensitivity import Leaf, Sensitivity, op_name, viewed

aten = torch.ops.aten


def sensitivity(
    graph: fx.Graph, narrow: torch.dtype, leaves: Mapping[fx.Node, Leaf], mutated: Mapping[int, fx.Node]
) -> Sensitivity:
    """Analyse a graph. `mutated` has the placeholder that a result is the new value of, by that result's position."""
    results: Any = graph.output_node().args[0]
    return Sensitivity(graph, narrow, leaves, {old: results[position] for position, old in mutated.items()})


def widen(
    graph: fx.Graph, narrow: torch.dtype, leaves: Mapping[fx.Node, Leaf], mutated: Mapping[int, fx.Node], faults: Faults
) -> None:
    output: Any = graph.output_node()
    found = sensitivity(graph, narrow, leaves, mutated)
    nodes, casts = list(graph.nodes), _Casts(leaves, faults)
    widened = {node for node in found.wide if _retype(node, narrow)}

    def operand(user: fx.Node, node: fx.Node) -> fx.Node:
        dtype = getattr(value_of(node), "dtype", None)
        if op_name(user).endswith("_like"):  # it reads only the shape
            user.update_kwarg("dtype", value_of(user).dtype)
            return node
        if user in found.wide:
            return casts.to(torch.float32, node, user) if dtype == narrow else node
        converts = op_name(user) == "_to_copy" and user.kwargs.get("dtype") not in (None, narrow)
        takes_wide = converts or op_name(user).startswith("sym_") or (node, user) in found.unrounded
        return casts.to(narrow, node, user) if node in widened and not takes_wide else node

    def result(position: int, node: Any) -> Any:
        if position in mutated:
            return casts.to(value_of(mutated[position]).dtype, node, output)
        return operand(output, node) if isinstance(node, fx.Node) else node

    for user in nodes[:-1]:
        if user in found.wide or widened.intersection(user.all_input_nodes):
            for node in user.all_input_nodes:
                if (new := operand(user, node)) is not node:
                    user.replace_input_with(node, new)
    output.args = (tuple(result(*each) for each in enumerate(output.args[0])),)


def _retype(node: fx.Node, narrow: torch.dtype) -> bool:
    """Make a node's result f32. Returns whether its result was narrow."""
    if not any(isinstance(x, Tensor) and x.dtype == narrow for x in pytree.tree_leaves(value_of(node))):
        return False
    with fake_mode(node.graph):
        node.meta["val"] = pytree.tree_map_only(Tensor, lambda x: x.float() if x.dtype == narrow else x, value_of(node))
    node.meta.pop("tensor_meta", None)
    node.args, node.kwargs = fx.node.map_aggregate(
        (node.args, node.kwargs), lambda x: torch.float32 if x is narrow else x
    )
    return True


class _Casts:
    """One for each tensor, before its first reader, so that the passes see one value where the model had one."""

    def __init__(self, leaves: Mapping[fx.Node, Leaf], faults: Faults):
        self._leaves, self._faults = leaves, faults
        self._made: dict[fx.Node, fx.Node] = {}

    def to(self, dtype: torch.dtype, node: fx.Node, reader: fx.Node) -> fx.Node:
        if value_of(node).dtype == dtype:
            return node
        if node not in self._made:
            edit = Editor(reader)
            self._made[node] = cast = edit(aten._to_copy.default, node, dtype=dtype)
            leaf = self._leaves.get(source := viewed(node))
            if dtype == torch.float16 and leaf and leaf.is_input and value_of(source).is_floating_point():
                lost = edit(aten.ne.Tensor, *(_is_infinite(edit, x) for x in (node, cast)))
                self._faults.add(f"{source.name} has a value too large for f16. Compile with bf16 or f32", edit, lost)
        return self._made[node]


def _is_infinite(edit: Editor, x: fx.Node) -> fx.Node:
    return edit(aten.eq.Scalar, edit(aten.abs.default, x), torch.inf)
