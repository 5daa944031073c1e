"""Sizes that depend on values. Each is read by the host, and checked before anything of that size is made."""

import operator
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from anychip.frontend.fx import origins
from anychip.frontend.fx.editing import Editor, value_of
from anychip.frontend.fx.formulas import size_before
from anychip.frontend.fx.regions import nodes_in
from anychip.frontend.fx.symbols import expression_of
from anychip.frontend.guards.faults import Faults

aten = torch.ops.aten

_DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)
_MAX_ELEMENTS = 1 << 36  # far beyond any memory, and far from where a count of bytes would overflow


def count_selections(graph: fx.Graph, faults: Faults) -> None:
    """Turn each `nonzero` into a count and a `nonzero_static`. The other ops that select have become `nonzero`."""
    node: Any
    for node in graph.find_nodes(op="call_function", target=aten.nonzero.default):
        edit, size = Editor(node), value_of(node).shape[0]
        count = edit(aten.sum.dim_IntList, edit(aten.ne.Scalar, node.args[0], 0), [])
        if (length := size_before(node, size)) is None:
            length = edit(aten._local_scalar_dense.default, count)
            length.meta["val"] = size
        else:  # the model needs as many as it knew of before
            message = f"A mask selects another number of elements than the model needs, {origins.of_node(node)}"
            faults.add(message, edit, edit(aten.ne.Scalar, count, length))
        node.target, node.kwargs = aten.nonzero_static.default, {"size": length, "fill_value": 0}


def limit(graph: fx.Graph, faults: Faults) -> None:
    """Stop a call before it makes a tensor whose size it took from a tensor, if that is negative or enormous.

    Call it before `count_selections`, whose counts need no limit.
    """
    taken: set[Any] = set()
    checked: set[frozenset[Any]] = set()
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and _gives_new_number(node):
            taken |= free_unbacked_symbols(value)
        if not taken or not isinstance(value, Tensor) or not taken & free_unbacked_symbols(value):
            continue
        dynamic = [size for size in value.shape if not isinstance(size, int)]
        key = frozenset(sympy.Mul(*map(expression_of, dynamic)).as_powers_dict().items())
        if key in checked or node.op == "placeholder":
            continue
        checked.add(key)
        edit = Editor(node)
        room: Any = _MAX_ELEMENTS
        message = f"A size that comes from a tensor's values is negative, or too large, {origins.of_node(node)}"
        for size in (known for each in dynamic if (known := size_before(node, each)) is not None):
            faults.stop_unless(message, edit, edit(operator.ge, size, 0))
            faults.stop_unless(message, edit, edit(operator.le, size, room))
            room = edit(operator.floordiv, room, edit(torch.sym_max, size, 1))


def guard_divisions(graph: fx.Graph, faults: Faults) -> None:
    """Stop a call before the host divides by such a number that is zero, where the processor would trap."""
    for node in list(graph.nodes):
        if node.target in _DIVISIONS and isinstance(divisor := node.args[1], fx.Node):
            value = value_of(divisor)
            if free_unbacked_symbols(value) and not statically_known_true(value > 0):
                edit = Editor(node)
                holds = edit(operator.ne, divisor, value.node.pytype(0))
                faults.stop_unless(f"A number is divided by zero {origins.of_node(node)}", edit, holds)


def reserve_stop(graph: fx.Graph, faults: Faults) -> str | None:
    """The stop for what the decompositions will assume of such sizes, if the graph has any."""
    values = (node.meta.get("val") for node in nodes_in(graph))
    if not any(isinstance(value, Tensor) and free_unbacked_symbols(value) for value in values):
        return None
    return faults.reserve("Sizes that come from tensors' values do not fit together")


def _gives_new_number(node: fx.Node) -> bool:
    return node.op == "placeholder" or node.target in (aten._local_scalar_dense.default, operator.getitem)
