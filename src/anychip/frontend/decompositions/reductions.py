"""Every reduction becomes a sum, product, maximum or minimum over listed axes, in a wide type."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import (
    as_tensor,
    counting_type,
    is_empty,
    is_static,
    pad_end,
    positions,
    take,
    wide,
)
from anychip.frontend.decompositions.registry import aten, family, rule

Axes = int | Sequence[int] | None
_BLOCK = 256  # elements that one thread scans in a row


def _listed(x: Tensor, axes: Axes) -> list[int]:
    axes = [axes] if isinstance(axes, int) else axes
    return sorted(axis % x.ndim for axis in axes) if axes and x.ndim else list(range(x.ndim))


def _summed_as(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() else torch.int64)


def _count(x: Tensor, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in _listed(x, axes))


@rule(aten.sum.dim_IntList)
def sum_(x: Tensor, axes: Axes, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(_summed_as(x, dtype))
    return aten.sum.dim_IntList(wide(x), _listed(x, axes), keepdim, dtype=wide(x).dtype).to(x.dtype) if x.ndim else x


@rule(aten.prod.default, aten.prod.dim_int)
def product(x: Tensor, axis: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(_summed_as(x, dtype))
    if axis is None or not x.ndim:
        return x.flatten().prod(0, dtype=x.dtype) if x.ndim else x
    return wide(x).prod(axis % x.ndim, keepdim, dtype=wide(x).dtype).to(x.dtype)


@rule(aten.mean.default, aten.mean.dim)
def mean(x: Tensor, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    if x.is_floating_point() and dtype is None and keepdim and x.ndim and _listed(x, axes) == [x.ndim - 1]:
        return NotImplemented  # the form that a written-out RMS norm has
    dtype = dtype or x.dtype
    return (wide(x.to(dtype)).sum(_listed(x, axes), keepdim) / _count(x, axes)).to(dtype)


@family(aten.amax, aten.amin, aten.max.default, aten.min.default)
def extremum(op: Any, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    """`amax` or `amin`. torch-mlir 20261001 takes one axis at a time, and finds each one's argmax as well."""
    reduce = torch.amax if "max" in op.name() else torch.amin
    return reduce(wide(x), _listed(x, axes), keepdim).to(x.dtype) if x.ndim else x


@family(aten.any.default, aten.any.dim, aten.any.dims)
def any_(op: Any, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    """A dynamic axis may be empty, and then has no maximum. A sum in floats cannot wrap around to zero."""
    found, listed = x.bool(), _listed(x, axes)
    if axes is None or axes not in ([], ()):
        has_maximum = is_static(*(x.shape[axis] for axis in listed))
        found = (found.int().amax(listed, keepdim) if has_maximum else found.float().sum(listed, keepdim)) != 0
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


@family(aten.max.dim, aten.min.dim)
def extremum_and_place(op: Any, x: Tensor, axis: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The first of equal values, and the first NaN if there is one."""
    if not x.ndim:
        return x, torch.zeros((), dtype=torch.int64)
    best = (torch.amax if "max" in op.name() else torch.amin)(x, axis, keepdim=True)
    hits = (x == best) | x.isnan() if x.is_floating_point() else x == best
    kind = counting_type(x.shape[axis])
    place = torch.where(hits, positions(x, axis, kind), torch.iinfo(kind).max).amin(axis, keepdim)
    return best if keepdim else best.squeeze(axis), place.long()


@family(aten.argmax, aten.argmin)
def place_of_extremum(op: Any, x: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
    search = torch.max if "max" in op.name() else torch.min
    if axis is None:
        return search(x.reshape(-1), 0)[1].reshape([1] * x.ndim if keepdim else [])
    return search(x, axis, keepdim)[1]


@rule(aten.var_mean.correction)
def variance_and_mean(
    x: Tensor, axes: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """`var_mean` in two passes. torch-mlir 20261001 computes a variance in f64."""
    values, axes = wide(x), _listed(x, axes)
    deviation = values - values.mean(axes, keepdim=True)
    deviation = deviation - deviation.mean(axes, keepdim=True)  # what rounding took from a mean that is far from zero
    freedom = (as_tensor(_count(x, axes), values.dtype) - (1 if correction is None else correction)).clamp(min=0)
    return ((deviation * deviation).sum(axes, keepdim) / freedom).to(x.dtype), values.mean(axes, keepdim).to(x.dtype)


@rule(aten.var.correction)
def variance(x: Tensor, axes: Axes = None, **options: Any) -> Tensor:
    return variance_and_mean(x, axes, **options)[0]


@rule(aten.linalg_vector_norm.default)
def vector_norm(
    x: Tensor, order: float = 2, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    size = x.abs().to(dtype or x.real.dtype)
    values, axes = wide(size), _listed(x, axes)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(size, axes, keepdim)
    norm = (values != 0).sum(axes, keepdim) if order == 0 else (values**order).sum(axes, keepdim) ** (1 / order)
    return norm.to(size.dtype)


@rule(aten.dist.default)
def distance(x: Tensor, y: Tensor, order: float = 2) -> Tensor:
    return vector_norm(x - y, order)


@rule(aten._cdist_forward.default)
def distances(x: Tensor, y: Tensor, order: float, mode: int | None) -> Tensor:
    return vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)


@rule(aten._pdist_forward.default)
def pair_distances(x: Tensor, order: float = 2) -> Tensor:
    count = x.shape[0]
    pairs, rows = torch.arange(count * (count - 1) // 2), torch.arange(count)
    starts = rows * (2 * count - rows - 1) // 2
    first = (pairs[:, None] >= starts).sum(1) - 1
    return vector_norm(take(x, 0, first) - take(x, 0, pairs - take(starts, 0, first) + first + 1), order, -1)


@rule(aten.cumsum.default)
def running_sum(x: Tensor, axis: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(_summed_as(x, dtype))
    if not x.ndim:
        return x
    size = x.shape[axis]
    if not is_static(size) or size <= 4 * _BLOCK:
        return wide(x).cumsum(axis % x.ndim, dtype=wide(x).dtype).to(x.dtype)
    # In blocks, which run side by side and round far less than one long chain of additions.
    blocks = pad_end(wide(x).movedim(axis, -1), -size % _BLOCK).unflatten(-1, (-1, _BLOCK))
    inside = blocks.cumsum(blocks.ndim - 1, dtype=blocks.dtype)
    earlier = torch.constant_pad_nd(running_sum(inside[..., :-1, -1], -1, dtype=blocks.dtype), [1, 0])
    return torch.flatten(inside + earlier.unsqueeze(-1), -2)[..., :size].movedim(-1, axis).to(x.dtype)


def _doubling_steps(x: Tensor, axis: int) -> list[tuple[Tensor, Tensor]]:
    """For a scan in log(n) steps: where each element's partner is, and whether it has one."""
    size = x.shape[axis]
    steps = [1 << n for n in range((size - 1).bit_length() if is_static(size) else 31)]
    return [((torch.arange(size) - step).clamp(min=0), positions(x, axis) >= step) for step in steps]


@rule(aten.cumprod.default)
def running_product(x: Tensor, axis: int, *, dtype: torch.dtype | None = None) -> Tensor:
    values = wide(x.to(_summed_as(x, dtype)))
    for partner, exists in _doubling_steps(x, axis) if x.ndim else ():
        values = torch.where(exists, values * take(values, axis, partner), values)
    return values


@rule(aten.logcumsumexp.default)
def running_log_sum(x: Tensor, axis: int) -> Tensor:
    """`logcumsumexp`. torch-mlir 20261001 gives infinities. Each sum is held as its greatest exponent and a factor."""
    peak, total = wide(x), torch.ones_like(wide(x))
    for partner, exists in _doubling_steps(x, axis) if x.ndim else ():
        other, its_total = take(peak, axis, partner), torch.where(exists, take(total, axis, partner), 0)
        ratio = torch.where(peak == other, 0, -(peak - other).abs()).exp()
        total = torch.where(peak >= other, total + its_total * ratio, total * ratio + its_total)
        peak = torch.maximum(peak, other)
    return peak + total.log()


@family(aten.cummax.default, aten.cummin.default)
def running_extremum(op: Any, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The last of equal values. A compile never finishes if the places take part in a dynamic scan."""
    if not x.ndim:
        return x, torch.zeros((), dtype=torch.int64)
    best, choose = wide(x), torch.maximum if "max" in op.name() else torch.minimum
    for partner, _ in _doubling_steps(x, axis):
        best = choose(take(best, axis, partner), best)
    reign = ((x == best) | x.isnan()).cumsum(axis) - 1
    places = positions(x, axis, counting_type(x.shape[axis])).expand(x.shape)
    starts = torch.full_like(places, x.shape[axis]).scatter_reduce(axis, reign, places, "amin")
    return best, starts.gather(axis, reign)


@rule(aten.addmm.default)
def addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if (beta, alpha) == (1, 1) and x.is_floating_point() and not is_empty(x):
        return NotImplemented
    scaled = x.new_zeros(x.shape[0], y.shape[1]) if is_empty(x) else wide(x) @ wide(y) * alpha
    return scaled + wide(bias) * beta if beta else scaled  # with a factor of zero, PyTorch ignores NaNs


@rule(aten.bilinear.default)
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A bilinear layer as a matmul and a sum. torch-mlir 20261001 has this for static sizes only."""
    halfway = (y @ weight.flatten(0, 1).T).unflatten(-1, weight.shape[:2])
    result: Tensor = (wide(halfway) * wide(x).unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@family(aten.mm.default, aten.bmm.default, aten.matmul.default)
def matrix_product(op: Any, x: Tensor, y: Tensor) -> Any:
    return op(x.int(), y.int()).to(x.dtype) if x.dtype in (torch.uint8, torch.int8, torch.int16) else NotImplemented
