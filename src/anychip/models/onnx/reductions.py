"""ONNX's ops along an axis."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anychip.models.onnx.registry import Context, as_size, op, single


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis, keep)
    return x


def _extreme(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        if not any(isinstance(x.shape[axis], int) and x.shape[axis] == 0 for axis in axes):
            return function(x.byte() if x.dtype == torch.bool else x, axes, keep)
        low, high = (-math.inf, math.inf) if x.is_floating_point() else (0, 1)
        if not x.is_floating_point() and x.dtype != torch.bool:
            low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
        return torch.full(x.sum(axes, keep).shape, low if function is torch.amax else high, dtype=x.dtype)

    return reduce


_REDUCERS: dict[str, Callable[..., Tensor]] = {
    "Sum": torch.sum,
    "Mean": lambda x, axes, keep: torch.mean(x if x.is_floating_point() else x.double(), axes, keep),
    "Max": _extreme(torch.amax),
    "Min": _extreme(torch.amin),
    "Prod": _product,
    "L1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "L2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
    "SumSquare": lambda x, axes, keep: (x * x).sum(axes, keep),
    "LogSum": lambda x, axes, keep: x.sum(axes, keep).log(),
    "LogSumExp": torch.logsumexp,
}


def _register(name: str) -> None:
    @op(f"Reduce{name}", known=("axes",))
    def reduce(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.ndim):
            return _REDUCERS[name](x[None], [0], False).to(x.dtype)
        axes = [axes] if isinstance(axes, int) else axes or list(range(x.ndim))
        wide = x.float() if x.dtype == torch.float16 and name.startswith("Log") else x  # the sum may not fit
        return _REDUCERS[name](wide, axes, bool(keepdims)).to(x.dtype)


for _name in _REDUCERS:
    _register(_name)


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def find(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return -function(x.flip(axis), axis, bool(keepdims)) + (x.shape[axis] - 1)
        return function(x, axis, bool(keepdims))

    return find


def _normalised(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, context: Context, axis: int | None = None) -> Tensor:
        axis = (-1 if context.opset >= 13 else 1) if axis is None else axis
        if context.opset >= 13 or axis % x.ndim == x.ndim - 1:
            return function(x, axis)
        return function(x.flatten(axis), -1).reshape(x.shape)  # older opsets take all the later axes together

    return apply


def _hardmax(x: Tensor, axis: int) -> Tensor:
    positions = torch.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return (positions == x.argmax(axis, keepdim=True)).to(x.dtype)


op("ArgMax")(_position(torch.argmax))
op("ArgMin")(_position(torch.argmin))
op("Softmax")(_normalised(torch.softmax))
op("anychip.Softmax")(
    lambda x, *, axis, opset: _normalised(torch.softmax)(x, context=Context(opset, (), {}), axis=axis)
)
op("Hardmax")(_normalised(_hardmax))
op("LogSoftmax")(_normalised(torch.log_softmax))


def _running(function: Callable[..., Tensor], first: int) -> Callable[..., Tensor]:
    def scan(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = single(axis)
        x = x.flip(axis) if reverse else x
        if exclusive:
            x = torch.cat([torch.full_like(x.narrow(axis, 0, 1), first), x], axis).narrow(axis, 0, x.shape[axis])
        results = function(x, axis).to(x.dtype)
        return results.flip(axis) if reverse else results

    return scan


op("CumSum", known=("axis",))(_running(torch.cumsum, 0))
op("CumProd", known=("axis",))(_running(torch.cumprod, 1))
op("LogCumSumExp")(lambda x, *, axis=0: x.logcumsumexp(axis))


@op("TopK", sizes=("k",))
def _top(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """TopK. Of equal values, ONNX takes the first."""
    return [
        part.narrow(axis, 0, as_size(single(k))) for part in x.sort(dim=axis, descending=bool(largest), stable=True)
    ]
