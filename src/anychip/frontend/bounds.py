"""Keep every index inside its tensor.

IREE's code does not check indices, so a bad token id would crash the process or read other memory. An index that
follows from shapes alone becomes a condition in the signature. Any other is clamped, and raises a fault flag that the
runtime turns into an error.
"""

from collections.abc import Callable, Mapping
from typing import Any, cast

import sympy
import torch
from torch import Tensor, fx

from anychip.frontend import origins
from anychip.frontend.symbols import Symbols, expression_of

aten = torch.ops.aten

_ALONG_AN_AXIS = (
    *(aten.gather.default, aten.index_select.default, aten.scatter.src, aten.scatter.value),
    *(aten.scatter_add.default, aten.scatter_reduce.two),
)
_SAME_VALUES = (
    *(aten.view.default, aten.unsqueeze.default, aten.squeeze.dims, aten.expand.default, aten.slice.Tensor),
    *(aten.select.int, aten.permute.default, aten.clone.default, aten.alias.default, aten.repeat.default),
)
_Range = tuple[Any, Any]  # the least and the greatest value


class _Editor:
    """Adds nodes before `anchor`, with their types worked out."""

    def __init__(self, anchor: fx.Node):
        self._anchor = anchor

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        graph = self._anchor.graph
        with graph.inserting_before(self._anchor):
            node = graph.call_function(target, args, kwargs)
        node.meta = origins.meta_of(self._anchor)
        node.meta["val"] = target(*fx.map_arg(args, _value), **kwargs)
        return node


def _value(node: Any) -> Any:
    return node.meta["val"] if isinstance(node, fx.Node) else node


def guard_indices(
    graph: fx.Graph, symbols: Symbols, constants: Mapping[fx.Node, Tensor], names: Mapping[fx.Node, str]
) -> tuple[list[str], fx.Node | None]:
    """Returns a message for each fault, and the node that holds their flags."""
    flags: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        if _divides_integers(node):
            edit, message = _Editor(node), f"An integer is divided by zero {origins.of_node(node)}"
            zero = edit(aten.eq.Scalar, node.args[1], 0)
            node.args = (node.args[0], edit(aten.add.Tensor, node.args[1], zero))  # the processor would trap
            flag = _any(edit, zero)
            flags[message] = edit(aten.maximum.default, flags[message], flag) if message in flags else flag
        for index, axis, wraps in _indices(node):
            size = _value(node.args[0]).shape[axis] if _value(node.args[0]).ndim else 1
            if 0 in [expression_of(extent) for extent in _value(index).shape]:
                continue
            if _prove(_range(index, constants), expression_of(size), wraps, symbols):
                continue
            edit = _Editor(node)
            safe, flag = _clamp(edit, node, index, axis, size, wraps)
            node.args = _swap(node, index, axis, safe)
            limit = symbols.dim(size)
            message = (
                f"{names.get(_through_views(index), 'An index')} has a value outside"
                f" {f'-{limit}' if wraps else 0} <= index < {limit}, {origins.of_node(node)}"
            )
            flags[message] = edit(aten.maximum.default, flags[message], flag) if message in flags else flag
    if not flags:
        return [], None
    return list(flags), _Editor(graph.output_node())(aten.cat.default, list(flags.values()))


def _divides_integers(node: Any) -> bool:
    if getattr(node.target, "overloadpacket", None) not in (aten.div, aten.remainder, aten.fmod):
        return False
    result = _value(node)
    whole = isinstance(result, Tensor) and not (result.is_floating_point() or result.is_complex())
    return whole and isinstance(_value(node.args[1]), Tensor) and 0 not in map(expression_of, result.shape)


def _indices(node: Any) -> list[tuple[fx.Node, int, bool]]:
    """Each index tensor of `node`, the axis that it selects on, and whether it may be negative."""
    if node.target is aten.embedding.default:
        return [(node.args[1], 0, False)]
    if node.target in _ALONG_AN_AXIS:
        return [(node.args[2], node.args[1], False)]
    if node.target in (aten.index.Tensor, aten.index_put.default):
        indices = enumerate(node.args[1])
        return [(index, axis, True) for axis, index in indices if index and _value(index).dtype != torch.bool]
    return []


def _swap(node: Any, index: fx.Node, axis: int, safe: fx.Node) -> tuple[Any, ...]:
    args = list(node.args)
    if isinstance(args[1], list | tuple):
        args[1] = [safe if position == axis else other for position, other in enumerate(args[1])]
    else:
        args[1 if node.target is aten.embedding.default else 2] = safe
    return tuple(args)


def _clamp(edit: _Editor, node: fx.Node, index: fx.Node, axis: int, size: Any, wraps: bool) -> tuple[fx.Node, fx.Node]:
    if index.target is aten.expand.default:  # IREE 3.14 cannot reduce over an axis that is only a dynamic broadcast
        safe, flag = _clamp(edit, node, cast(fx.Node, index.args[0]), axis, size, wraps)
        return edit(aten.expand.default, safe, index.args[1]), flag
    limit = size if isinstance(size, int) else edit(aten.sym_size.int, node.args[0], axis % _value(node.args[0]).ndim)
    if wraps:
        index = edit(aten.where.self, edit(aten.lt.Scalar, index, 0), edit(aten.add.Tensor, index, limit), index)
    inside = edit(aten.logical_and.default, edit(aten.ge.Scalar, index, 0), edit(aten.lt.Scalar, index, limit))
    safe = edit(aten.mul.Tensor, index, edit(aten._to_copy.default, inside, dtype=_value(index).dtype))
    return safe, _any(edit, edit(aten.logical_not.default, inside))


def _any(edit: _Editor, mask: fx.Node) -> fx.Node:
    flag = edit(aten._to_copy.default, mask, dtype=torch.int32)
    if rank := _value(flag).ndim:
        flag = edit(aten.amax.default, flag, list(range(rank)))
    return edit(aten.unsqueeze.default, flag, 0)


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
    """Exact when it depends on symbols, since it then decides which calls are refused."""
    if node in constants:
        return sympy.Integer(int(constants[node].min())), sympy.Integer(int(constants[node].max()))
    if node.target in _SAME_VALUES:
        inner = _range(node.args[0], constants)
        whole = expression_of(_value(node).numel()) == expression_of(_value(node.args[0]).numel())
        fixed = inner is not None and not (inner[0].free_symbols or inner[1].free_symbols)
        return inner if fixed or whole or node.target in (aten.expand.default, aten.repeat.default) else None
    if node.target is aten.arange.start_step and _value(node).dtype == torch.int64:
        start, end, *step = map(_value, node.args)
        if step in ([], [1]) and all(isinstance(limit, int | torch.SymInt) for limit in (start, end)):
            return expression_of(start), expression_of(end) - 1
    if node.target is aten.add.Tensor and not node.kwargs and isinstance(_value(node.args[1]), int | torch.SymInt):
        inner, shift = _range(node.args[0], constants), expression_of(_value(node.args[1]))
        return (inner[0] + shift, inner[1] + shift) if inner else None
    return None
