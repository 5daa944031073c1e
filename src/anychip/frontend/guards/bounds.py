"""Keep every index inside its tensor.

IREE's code does not check indices, so a bad token id would crash the process or read other memory. An index that
follows from shapes alone becomes a condition in the signature. Any other is clamped, and raises a fault flag that the
runtime turns into an error.
"""

import operator
from collections.abc import Mapping
from typing import Any, cast

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from anychip.frontend.fx import origins
from anychip.frontend.fx.editing import Editor, value_of
from anychip.frontend.fx.formulas import size_before
from anychip.frontend.fx.symbols import Symbols, expression_of
from anychip.frontend.guards.faults import Faults

aten = torch.ops.aten

_ALONG_AN_AXIS = (
    *(aten.gather.default, aten.index_select.default, aten.scatter.src, aten.scatter.value),
    *(aten.scatter_add.default, aten.scatter_reduce.two),
)
_SAME_VALUES = (
    *(aten.view.default, aten.unsqueeze.default, aten.squeeze.dims, aten.expand.default, aten.slice.Tensor),
    *(aten.select.int, aten.permute.default, aten.clone.default, aten.alias.default, aten.repeat.default),
)
IN_RANGE = "in_range"  # in the metadata of a node whose indices need no guard
_Range = tuple[Any, Any]  # the least and the greatest value


def guard_indices(
    graph: fx.Graph, symbols: Symbols, constants: Mapping[fx.Node, Tensor], names: Mapping[fx.Node, str], faults: Faults
) -> None:
    for node in list(graph.nodes):
        if _divides_integers(node):
            edit, message = Editor(node), f"An integer is divided by zero {origins.of_node(node)}"
            zero = edit(aten.eq.Scalar, node.args[1], 0)
            node.args = (node.args[0], edit(aten.add.Tensor, node.args[1], zero))  # the processor would trap
            faults.add(message, edit, zero)
        for index, axis, wraps in _indices(node) if IN_RANGE not in node.meta else ():
            size = value_of(node.args[0]).shape[axis] if value_of(node.args[0]).ndim else 1
            if 0 in [expression_of(extent) for extent in value_of(index).shape]:
                continue
            if _prove(_range(index, constants), expression_of(size), wraps, symbols):
                continue
            edit = Editor(node)
            if free_unbacked_symbols(size):  # an empty tensor has no place to clamp an index to
                count = size_before(node, torch.sym_min(value_of(index).numel(), 1))
                holds = edit(operator.le, count, size_before(node, size))
                faults.stop_unless(f"An empty tensor is indexed {origins.of_node(node)}", edit, holds)
            safe, outside = _clamp(edit, node, index, axis, size, wraps)
            node.args = _swap(node, index, axis, safe)
            limit = "its size" if (known := symbols.dim(size)) == "?" else known
            message = (
                f"{names.get(_through_views(index), 'An index')} has a value outside"
                f" {f'-{limit}' if wraps else 0} <= index < {limit}, {origins.of_node(node)}"
            )
            faults.add(message, edit, outside)


def _divides_integers(node: Any) -> bool:
    if getattr(node.target, "overloadpacket", None) not in (aten.div, aten.remainder, aten.fmod):
        return False
    result = value_of(node)
    whole = isinstance(result, Tensor) and not (result.is_floating_point() or result.is_complex())
    return whole and isinstance(value_of(node.args[1]), Tensor) and 0 not in map(expression_of, result.shape)


def _indices(node: Any) -> list[tuple[fx.Node, int, bool]]:
    """Each index tensor of `node`, the axis that it selects on, and whether it may be negative."""
    if node.target is aten.embedding.default:
        return [(node.args[1], 0, False)]
    if node.target in _ALONG_AN_AXIS:
        return [(node.args[2], node.args[1], False)]
    if node.target in (aten.index.Tensor, aten.index_put.default):
        indices = enumerate(node.args[1])
        return [(index, axis, True) for axis, index in indices if index and value_of(index).dtype != torch.bool]
    return []


def _swap(node: Any, index: fx.Node, axis: int, safe: fx.Node) -> tuple[Any, ...]:
    args = list(node.args)
    if isinstance(args[1], list | tuple):
        args[1] = [safe if position == axis else other for position, other in enumerate(args[1])]
    else:
        args[1 if node.target is aten.embedding.default else 2] = safe
    return tuple(args)


def _clamp(edit: Editor, node: fx.Node, index: fx.Node, axis: int, size: Any, wraps: bool) -> tuple[fx.Node, fx.Node]:
    if index.target is aten.expand.default:  # IREE 3.14 cannot reduce over an axis that is only a dynamic broadcast
        safe, outside = _clamp(edit, node, cast(fx.Node, index.args[0]), axis, size, wraps)
        return edit(aten.expand.default, safe, index.args[1]), outside
    limit = size if isinstance(size, int) else edit(aten.sym_size.int, node.args[0], axis % value_of(node.args[0]).ndim)
    if wraps:
        index = edit(aten.where.self, edit(aten.lt.Scalar, index, 0), edit(aten.add.Tensor, index, limit), index)
    inside = edit(aten.logical_and.default, edit(aten.ge.Scalar, index, 0), edit(aten.lt.Scalar, index, limit))
    safe = edit(aten.mul.Tensor, index, edit(aten._to_copy.default, inside, dtype=value_of(index).dtype))
    return safe, edit(aten.logical_not.default, inside)


def _prove(values: _Range | None, size: Any, wraps: bool, symbols: Symbols) -> bool:
    if values is None:
        return False
    conditions = [sympy.Ge(values[0], -size if wraps else 0), sympy.Lt(values[1], size)]
    if any(condition is sympy.false or not symbols.knows(condition) for condition in conditions):
        return False
    for condition in conditions:
        symbols.require(condition)
    return True


def _through_views(node: Any) -> Any:
    return _through_views(node.args[0]) if node.target in _SAME_VALUES else node


def _range(node: Any, constants: Mapping[fx.Node, Tensor]) -> _Range | None:
    """The bounds of an index tensor.

    They are exact when it depends on symbols, since it then decides which calls are refused.
    """
    if node in constants:
        return sympy.Integer(int(constants[node].min())), sympy.Integer(int(constants[node].max()))
    if node.target in _SAME_VALUES:
        inner = _range(node.args[0], constants)
        whole = expression_of(value_of(node).numel()) == expression_of(value_of(node.args[0]).numel())
        fixed = inner is not None and not (inner[0].free_symbols or inner[1].free_symbols)
        return inner if fixed or whole or node.target in (aten.expand.default, aten.repeat.default) else None
    if node.target is aten.arange.start_step and value_of(node).dtype == torch.int64:
        start, end, *step = map(value_of, node.args)
        if step in ([], [1]) and all(isinstance(limit, int | torch.SymInt) for limit in (start, end)):
            return expression_of(start), expression_of(end) - 1
    if node.target is aten.add.Tensor and not node.kwargs and isinstance(value_of(node.args[1]), int | torch.SymInt):
        inner, shift = _range(node.args[0], constants), expression_of(value_of(node.args[1]))
        return (inner[0] + shift, inner[1] + shift) if inner else None
    return None
