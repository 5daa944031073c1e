"""ONNX's If, Loop and Scan, as PyTorch's ops for them.

An attribute that is a graph comes as a `Body`. PyTorch traces a body apart, so all that it reads is passed to it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.scan import scan_op

from anychip.frontend.fx.regions import ENDLESS
from anychip.models.onnx.registry import Context, Value, as_size, op, require


@dataclass(frozen=True)
class Body:
    """A graph that a node holds, with the values that it reads from outside."""

    run: Callable[[Mapping[Any, Any], Sequence[Value]], list[Value]]  # on those values, and on its own inputs
    outside: Mapping[Any, Value]
    passes_condition: bool  # its first result is its second input, or the constant true

    def operands(self) -> list[Any]:
        """The tensors and the dynamic sizes among the values from outside."""
        return [part for value in self.outside.values() for part in _parts(value)]

    def __call__(self, operands: Sequence[Any], given: Sequence[Value], context: Context) -> list[Tensor]:
        """Its results, each dense and in memory of its own, as PyTorch's ops need them."""
        feed = iter(operands)
        outside = {name: _rebuilt(value, feed) for name, value in self.outside.items()}
        return [_own(context.tensor(x)) for x in self.run(outside, given)]


def _parts(value: Value) -> list[Any]:
    if isinstance(value, Tensor):
        return [value]
    return [item for item in value.flat if isinstance(item, torch.SymInt)] if value.dtype == object else []


def _rebuilt(value: Value, parts: Any) -> Any:
    if isinstance(value, Tensor):
        return next(parts)
    if value.dtype != object:
        return value
    made = np.empty(value.shape, object)
    for index, item in np.ndenumerate(value):
        made[index] = next(parts) if isinstance(item, torch.SymInt) else item
    return made


def _own(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


class _Operands:
    """What some bodies read from outside. PyTorch takes each tensor only once."""

    def __init__(self, *bodies: Body):
        self.all = tuple({id(x): x for body in bodies for x in body.operands()}.values())

    def of(self, body: Body, given: Sequence[Any]) -> list[Any]:
        by_id = dict(zip(map(id, self.all), given[len(given) - len(self.all) :], strict=True))
        return [by_id[id(x)] for x in body.operands()]


@op("If", raw=True)
def _if(condition: Value, *, then_branch: Body, else_branch: Body, context: Context) -> Any:
    if not isinstance(condition, Tensor):
        body = then_branch if condition.item() else else_branch
        return body.run(body.outside, ())
    outside = _Operands(then_branch, else_branch)

    def side(body: Body) -> Any:
        return lambda *given: tuple(body(outside.of(body, given), (), context))

    return cond_op(condition.reshape(()), side(then_branch), side(else_branch), outside.all)


@op("Loop", raw=True)
def _loop(limit: Any, condition: Any, *first: Value, body: Body, context: Context) -> Any:
    """A loop that has outputs for each turn is a scan. If its count of turns is not known, a first run finds that."""
    outside, count = _Operands(body), len(first)
    carried = [_own(context.tensor(x)) for x in first]
    most = context.tensor(np.array(ENDLESS) if limit is None else limit).reshape(())
    starts = context.tensor(np.array(True) if condition is None else condition).reshape(())

    def turn(number: Tensor, given: Sequence[Any]) -> list[Tensor]:
        results = body(outside.of(body, given), [number, np.array(True), *given[:count]], context)
        for old, new in zip(given[:count], results[1:], strict=False):
            require(old.ndim == new.ndim and all(map(_may_be_same, old.shape, new.shape)), "a value that grows")
        return results

    def step(number: Tensor, goes_on: Tensor, *given: Any) -> tuple[Tensor, ...]:
        more, *results = turn(number, [*given[:count], *given[count + 1 :]])
        more = more.reshape(()) if condition is not None else goes_on
        return number + 1, more & (number + 1 < given[count]), *results[:count]

    def run_while() -> Any:
        start = torch.zeros((), dtype=torch.int64), starts & (most > 0), *carried
        return torch.ops.higher_order.while_loop(
            lambda _, goes_on, *given: goes_on.clone(), step, start, (_own(most), *outside.all)
        )

    if len(context.outputs) == count:
        return run_while()[2:]
    if limit is not None and (condition is None or body.passes_condition):
        is_known = not isinstance(limit, Tensor) and not isinstance(condition, Tensor)
        turns = (
            torch.sym_max(limit.item(), 0) * bool(condition is None or condition.item())
            if is_known
            else as_size(most.clamp(min=0) * starts)
        )
    else:
        turns = as_size(run_while()[0])

    def row(*given: Any) -> list[Tensor]:
        return turn(given[count], [*given[:count], *given[count + 1 :]])[1:]

    results = scan_op(row, carried, [torch.arange(torch.sym_max(turns, 1))], outside.all)  # it takes no empty input
    ran = torch.scalar_tensor(turns, dtype=torch.int64) > 0
    return [
        *(torch.where(ran, *pair) for pair in zip(results, carried, strict=False)),
        *(x[:turns] for x in results[count:]),
    ]


def _may_be_same(a: Any, b: Any) -> bool:
    return not (isinstance(a, int) and isinstance(b, int)) or a == b


@op("Scan")
def _scan(
    *given: Tensor, body: Body, num_scan_inputs: int, context: Context,
    scan_input_axes: Any = None, scan_input_directions: Any = None,
    scan_output_axes: Any = None, scan_output_directions: Any = None,
) -> list[Tensor]:  # fmt: skip
    require(context.opset > 8, "opset 8")
    outside, count, zeros = _Operands(body), len(given) - num_scan_inputs, [0] * (len(given) + len(context.outputs))
    inputs = [
        _own(x.movedim(axis, 0).flip([0] * backwards))
        for x, axis, backwards in zip(
            given[count:], scan_input_axes or zeros, scan_input_directions or zeros, strict=False
        )
    ]

    def step(*operands: Any) -> list[Tensor]:
        return body(outside.of(body, operands), operands[: len(given)], context)

    results = scan_op(step, list(map(_own, given[:count])), inputs, outside.all)
    outputs = zip(results[count:], scan_output_axes or zeros, scan_output_directions or zeros, strict=False)
    return [*results[:count], *(x.flip([0] * backwards).movedim(0, axis) for x, axis, backwards in outputs)]
