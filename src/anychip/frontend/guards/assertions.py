"""The model's assertions. One on values becomes a fault, and one on the inputs' sizes is in the signature."""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from anychip.frontend.fx import origins
from anychip.frontend.fx.editing import Editor, ancestors, value_of
from anychip.frontend.guards.faults import Faults

aten = torch.ops.aten

_DROPPED = ("aten::_assert", "aten::sym_constrain_range", "aten::_functional_assert", "aten::_linalg_check_errors")
_COUNTABLE = (aten._local_scalar_dense.default, aten.nonzero.default)  # `as_tensor` needs no host for these
_ON_TENSORS: dict[Any, Any] = {
    **{getattr(operator, name): getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{getattr(operator, name): getattr(aten, name).Tensor for name in ("add", "sub", "mul")},
    operator.and_: aten.bitwise_and.Tensor,
    operator.or_: aten.bitwise_or.Tensor,
    operator.mod: aten.remainder.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.neg: aten.neg.default,
    operator.abs: aten.abs.default,
    torch.sym_not: aten.logical_not.default,
    torch.sym_ite: aten.where.self,
    torch.sym_min: aten.minimum.default,
    torch.sym_max: aten.maximum.default,
}


def guard(graph: fx.Graph, faults: Faults) -> None:
    node: Any
    checks = graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
    needed = (
        ancestors([graph.output_node(), *faults.nodes(), *filter(_checks_tensor, graph.nodes)]) if checks else set()
    )
    for node in list(graph.nodes):
        edit = Editor(node)
        if node.target in (aten._assert_async.default, aten._assert_async.msg):
            text = node.args[1].strip().rstrip(".") if len(node.args) > 1 else ""
            message = f"{text or 'An assertion fails'}, {origins.of_node(node)}"
            faults.add(message, edit, edit(aten.logical_not.default, node.args[0]))
        elif node.target is aten._assert_scalar.default and reads_values(node) and not _is_given(node.args[0]):
            message = f"A check on a tensor's values fails, {origins.of_node(node)}"
            if any(each in needed or each.target not in _COUNTABLE for each in _sources(node)):
                faults.stop_unless(message, edit, node.args[0])  # later sizes may rely on it
            else:
                faults.add(message, edit, edit(aten.logical_not.default, as_tensor(edit, node.args[0])))
        elif node.target is aten._linalg_check_errors.default:
            message = f"{node.args[1]} fails for its matrix, {origins.of_node(node)}"
            faults.add(message, edit, edit(aten.ne.Scalar, node.args[0], 0))


def drop(graph: fx.Graph, keep: Collection[fx.Node]) -> None:
    """Remove the assertions, and whatever else nothing reads."""
    for node in reversed(graph.nodes):
        name = node.target.name() if isinstance(node.target, torch._ops.OpOverload) else ""
        unread = node.op == "call_function" and not node.users and node not in keep
        if unread and (name.startswith(_DROPPED) or not node.is_impure(False)):
            graph.erase_node(node)


def _checks_tensor(node: fx.Node) -> bool:
    return node.target in (aten._assert_async.default, aten._assert_async.msg, aten._linalg_check_errors.default)


def reads_values(node: fx.Node) -> bool:
    return bool(_sources(node))


def _sources(node: Any) -> set[fx.Node]:
    """The nodes that a Python number takes a tensor's values from."""
    if node.target is aten._local_scalar_dense.default:
        return {node}
    if node.target is aten.sym_size.int:
        return {node.args[0]} if free_unbacked_symbols(value_of(node)) or _mask_counted(node) else set()
    if node.op == "placeholder" or node.target is operator.getitem:
        return {node} if free_unbacked_symbols(value_of(node)) else set()
    numbers = (each for each in node.all_input_nodes if not isinstance(value_of(each), Tensor))
    return {source for each in numbers for source in _sources(each)}


def _is_given(condition: Any) -> bool:
    """Whether it is export's own remark that a size is not negative."""
    return condition.target is operator.ge and condition.args[0].target is aten.sym_size.int and condition.args[1] == 0


def _mask_counted(size: Any) -> Any:
    """The mask, if `size` is the number of elements that one selects."""
    selection, axis = size.args
    return selection.args[0] if selection.target is aten.nonzero.default and axis == 0 else None


def as_tensor(edit: Editor, number: Any) -> fx.Node:
    """Python's arithmetic, done on the device, so that a check neither waits for it nor needs a dynamic shape."""
    target, value = getattr(number, "target", None), value_of(number)
    if target is aten._local_scalar_dense.default:
        scalar = edit(aten.view.default, number.args[0], [])
        if value_of(scalar).dtype == torch.float64:
            return scalar
        return edit(aten._to_copy.default, scalar, dtype=_dtype(value))
    if target is aten.sym_size.int and (mask := _mask_counted(number)):
        return edit(aten.sum.dim_IntList, edit(aten.ne.Scalar, mask, 0), [])
    if target in _ON_TENSORS:
        return edit(_ON_TENSORS[target], *(as_tensor(edit, operand) for operand in number.args))
    if target is operator.floordiv:
        return edit(aten.div.Tensor_mode, *(as_tensor(edit, x) for x in number.args), rounding_mode="floor")
    if target is torch.sym_float:
        return edit(aten._to_copy.default, as_tensor(edit, number.args[0]), dtype=torch.float32)
    if isinstance(value, float) and abs(value) > torch.finfo(torch.float32).max:
        number = math.copysign(math.inf, value)
    return edit(aten.scalar_tensor.default, number, dtype=_dtype(value))


def _dtype(number: Any) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float32
