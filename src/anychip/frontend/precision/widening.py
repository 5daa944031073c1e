"""Bring back to f32 the parts of a 16-bit graph that `sensitivity` finds."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from anychip.core.records import replace
from anychip.frontend.fx import regions
from anychip.frontend.fx.editing import Editor, fake_mode, value_of
from anychip.frontend.guards.faults import Faults
from anychip.frontend.precision.sensitivity import Leaf, Sensitivity, op_name, viewed

aten = torch.ops.aten

_FEW = 4096  # elements


def sensitivity(
    graph: fx.Graph,
    narrow: torch.dtype,
    leaves: Mapping[fx.Node, Leaf],
    mutated: Mapping[int, fx.Node],
    wide_results: Collection[int] = (),
) -> Sensitivity:
    """Analyse a graph. `mutated` has the placeholder that a result is the new value of, by that result's position."""
    results = regions.results_of(graph)
    wanted = [results[position] for position in wide_results]
    for node in filter(regions.bodies_of, graph.nodes):
        wanted += [node.args[position + 1] for position in _wide_operands(node, narrow, leaves)]
    return Sensitivity(graph, narrow, leaves, {old: results[position] for position, old in mutated.items()}, wanted)


def _wide_results(region: fx.Node, narrow: torch.dtype) -> list[int]:
    """The small results of a branch or a loop, such as a time or an error, whose roundings would add up."""
    sizes = [x.numel() if getattr(x, "dtype", None) == narrow else None for x in value_of(region)]
    return [position for position, size in enumerate(sizes) if isinstance(size, int) and size <= _FEW]


def _body(
    region: fx.Node, body: fx.Graph, narrow: torch.dtype, leaves: Mapping[fx.Node, Leaf], wide: Collection[int]
) -> tuple[dict[fx.Node, Leaf], dict[int, fx.Node], list[int]]:
    """The last arguments of `sensitivity` for a body, whose operands at the positions in `wide` are f32."""
    count, inner = regions.carried_count(region), {}
    for position, (parameter, operand) in enumerate(zip(regions.parameters_of(body), region.args[1:], strict=True)):
        leaf = leaves.get(operand) if position >= count and isinstance(operand, fx.Node) else None
        is_wide = position >= count or position in wide
        inner[parameter] = replace(leaf or Leaf(True, False, is_wide), stays_wide=position in wide)
    return inner, {}, [position + bool(count) for position in _wide_results(region, narrow)]


def _wide_operands(region: fx.Node, narrow: torch.dtype, leaves: Mapping[fx.Node, Leaf]) -> set[int]:
    wide = set(_wide_results(region, narrow) if regions.carried_count(region) else ())
    for body in regions.bodies_of(region):
        found = sensitivity(body, narrow, *_body(region, body, narrow, leaves, wide)).wide
        wide |= {n for n, x in enumerate(regions.parameters_of(body)) if x in found and _is(x, narrow)}
    return wide


def _is(node: Any, dtype: torch.dtype) -> bool:
    return getattr(value_of(node), "dtype", None) == dtype


def widen(
    graph: fx.Graph,
    narrow: torch.dtype,
    leaves: Mapping[fx.Node, Leaf],
    mutated: Mapping[int, fx.Node],
    faults: Faults,
    wide_results: Collection[int] | None = None,
) -> None:
    """`wide_results` is given for a body, whose other results keep their types."""
    output: Any = graph.output_node()
    found = sensitivity(graph, narrow, leaves, mutated, wide_results or ())
    nodes, casts = list(graph.nodes), _Casts(leaves if wide_results is None else {}, faults)
    takes = {node: _wide_operands(node, narrow, leaves) for node in nodes if regions.bodies_of(node)}
    widened = {node for node in found.wide if _retype(node, narrow)}

    def operand(user: fx.Node, node: fx.Node) -> fx.Node:
        if op_name(user).endswith("_like"):  # it reads only the shape
            user.update_kwarg("dtype", value_of(user).dtype)
            return node
        if user in found.wide:
            return casts.to(torch.float32, node, user) if _is(node, narrow) else node
        converts = op_name(user) == "_to_copy" and user.kwargs.get("dtype") not in (None, narrow)
        takes_wide = converts or op_name(user).startswith("sym_") or (node, user) in found.unrounded
        return casts.to(narrow, node, user) if node in widened and not takes_wide else node

    def passed(user: fx.Node, node: Any, is_wide: bool) -> Any:
        return casts.to(torch.float32 if is_wide else narrow, node, user) if is_wide or node in widened else node

    def result(position: int, node: Any) -> Any:
        if wide_results is not None:
            return passed(output, node, position in wide_results)
        if position in mutated:
            return casts.to(value_of(mutated[position]).dtype, node, output)
        return operand(output, node) if isinstance(node, fx.Node) else node

    for user in nodes[:-1]:
        if user in takes:
            widened |= _widen_region(user, narrow, leaves, takes[user], faults)
            user.args = (user.args[0], *(passed(user, x, n in takes[user]) for n, x in enumerate(user.args[1:])))
        elif user in found.wide or widened.intersection(user.all_input_nodes):
            for node in user.all_input_nodes:
                if (new := operand(user, node)) is not node:
                    user.replace_input_with(node, new)
    output.args = (tuple(result(*each) for each in enumerate(output.args[0])),)


def _widen_region(
    region: fx.Node, narrow: torch.dtype, leaves: Mapping[fx.Node, Leaf], wide: Collection[int], faults: Faults
) -> set[fx.Node]:
    """Returns its results that are now f32."""
    for body in regions.bodies_of(region):
        inner, mutated, results = _body(region, body, narrow, leaves, wide)
        fixed = {node: replace(leaf, is_wide=leaf.stays_wide) for node, leaf in inner.items()}
        widen(body, narrow, fixed, mutated, faults, results)
    results = _wide_results(region, narrow)
    with fake_mode(region.graph):
        region.meta["val"] = tuple(x.float() if n in results else x for n, x in enumerate(value_of(region)))
    return {item for item in list(region.users) if item.args[1] in results and _retype(item, narrow)}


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
