"""Pooling as a gather of each window and a reduction over it, for any rank, rounding mode and dynamic size."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anychip.core.sizes import ceil_div
from anychip.frontend.decompositions.axes import NARROW, along, as_tensor, extreme, is_static, per_axis, take, wide
from anychip.frontend.decompositions.registry import aten, family, rule


@dataclass(frozen=True)
class _Windows:
    """The pooling windows along one axis. Both tensors are [windows, taps]."""

    places: Tensor
    inside: Tensor


def _rank(op: Any) -> int:
    return 3 if "3d" in op.name() else 2


def _sliding(size: int, kernel: int, stride: int, padding: int, dilation: int, *, ceil_mode: bool) -> _Windows:
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    count = (room + (stride - 1) * ceil_mode) // stride + 1
    if ceil_mode and (count - 1) * stride >= size + padding:  # as PyTorch asks it, so that no new guard arises
        count -= 1
    if is_static(size, kernel, padding, dilation):  # with `ceil_mode`, a window may be far larger than the image
        kernel = min(kernel, ceil_div(size + 2 * padding, dilation))
    places = torch.arange(count)[:, None] * stride + torch.arange(kernel) * dilation - padding
    return _Windows(places, (places >= 0) & (places < size))


def _all_sliding(x: Tensor, rank: int, ceil_mode: bool, kernel: Any, stride: Any, *others: Any) -> list[_Windows]:
    settings = [per_axis(values, rank) for values in (kernel, stride or kernel, *others)]
    return [_sliding(*one, ceil_mode=ceil_mode) for one in zip(x.shape[-rank:], *settings, strict=True)]


def _adaptive(size: int, count: int) -> _Windows:
    steps = torch.arange(count)[:, None]
    taps = size // count + (0 if is_static(size, count) and size % count == 0 else 2)
    places = steps * size // count + torch.arange(taps)
    return _Windows(places, places * count < (steps + 1) * size)


def _average(x: Tensor, windows: list[_Windows], divisors: list[Any]) -> Tensor:
    x = wide(x)
    for axis, window in enumerate(windows, -len(windows)):
        inside = window.inside.reshape([*window.inside.shape, *[1] * (-1 - axis)])
        x = torch.where(inside, take(x, axis, window.places * window.inside), 0).sum(axis)
    counts = [along(n, axis, x.ndim) if isinstance(n, Tensor) else n for axis, n in enumerate(divisors, -len(divisors))]
    return torch.div(
        x, functools.reduce(operator.mul, counts), rounding_mode=None if x.is_floating_point() else "trunc"
    )


def _greatest(x: Tensor, windows: list[_Windows]) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and its flat index: that of the first of equal values, or of the last NaN."""
    rank, places, inside = len(windows), as_tensor(0, torch.int64), as_tensor(True, torch.bool)
    for axis, window in enumerate(windows):
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = window.places.shape
        places = places * x.shape[axis - rank] + window.places.reshape(shape)
        inside = inside & window.inside.reshape(shape)
    x, taps = wide(x), list(range(-rank, 0))
    values = torch.where(inside, take(x.flatten(-rank), -1, places * inside), extreme(x.dtype, -1))
    best = values.amax(taps, keepdim=True)
    first = torch.where(inside & (values == best), places, extreme(torch.int64, 1)).amin(taps)
    last_nan = torch.where(values.isnan(), places, -1).amax(taps)
    return best.squeeze(taps), torch.where(last_nan >= 0, last_nan, first)


@family(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
def max_pool(
    op: Any, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    return _greatest(x, _all_sliding(x, _rank(op), ceil_mode, kernel, stride, padding, dilation))


def _suits_kernels(x: Tensor, ceil_mode: bool, kernel: Any, *others: Any) -> bool:
    """Whether kernels cover a pooling, with some padding if it rounds sizes up.

    Such a pooling is kept whole, for a kernel or else for the pass that expands it.
    """
    numbers = [n for values in (kernel, *others) for n in per_axis(values, 2)]
    usual = x.ndim == 4 and x.dtype in (torch.float32, *NARROW) and is_static(*numbers, *x.shape[2:] * ceil_mode)
    return usual and math.prod(per_axis(kernel, 2)) <= 25


def _lengthened(x: Tensor, windows: list[_Windows], kernel: Any, stride: Any, *others: Any) -> Tensor:
    """`x` with so many zeros at its ends that rounding down gives as many windows as rounding up did."""
    settings = [per_axis(values, 2) for values in (kernel, stride or kernel, *others)]
    missing = [
        max((len(window.places) - 1) * step + dilation * (taps - 1) + 1 - size - 2 * padding, 0)
        for window, size, taps, step, padding, dilation in zip(windows, x.shape[2:], *settings, strict=True)
    ]
    return aten.constant_pad_nd(x, [0, missing[1], 0, missing[0]], 0.0) if any(missing) else x


@rule(aten.max_pool2d.default)
def max_pool_alone(
    x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Any:
    settings = kernel, stride, padding, dilation
    if not _suits_kernels(x, ceil_mode, *settings):
        return aten.max_pool2d_with_indices(x, *settings, ceil_mode)[0]
    return NotImplemented


@family(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(op: Any, x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    return _greatest(x, list(map(_adaptive, x.shape[-_rank(op) :], per_axis(sizes, _rank(op)))))


@family(aten.avg_pool2d, aten.avg_pool3d)
def average_pool(
    op: Any,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    rank, by_taps = _rank(op), count_include_pad or not any(per_axis(padding, 2))
    covered = rank == 2 and not divisor_override and _suits_kernels(x, ceil_mode, kernel, stride, padding)
    if covered and by_taps and not ceil_mode:
        return NotImplemented
    windows = _all_sliding(x, rank, ceil_mode, kernel, stride, padding, 1)
    axes = zip(windows, x.shape[-rank:], per_axis(padding, rank), strict=True)
    counts = [(w.places < size + margin if count_include_pad else w.inside).sum(1) for w, size, margin in axes]
    if covered:
        longer = _lengthened(x, windows, kernel, stride, padding, 1) if ceil_mode else x
        gains = math.prod(per_axis(kernel, 2)) / (counts[0][:, None] * counts[1]).float()
        return wide(aten.avg_pool2d(longer, kernel, stride, padding)) * gains
    return _average(x, windows, [divisor_override] if divisor_override else counts)


@family(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_average_pool(op: Any, x: Tensor, sizes: Sequence[int]) -> Tensor:
    windows = list(map(_adaptive, x.shape[-_rank(op) :], per_axis(sizes, _rank(op))))
    return _average(x, windows, [window.inside.sum(1) for window in windows])
