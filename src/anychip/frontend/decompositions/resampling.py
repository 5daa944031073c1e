"""Interpolation and grid sampling as gathers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch.fx.experimental.symbolic_shapes import statically_known_true

from anychip.frontend.decompositions.axes import along, as_tensor, take, wide
from anychip.frontend.decompositions.registry import Unsupported, aten, family, rule

_NEAREST, _BICUBIC, _REFLECTION = 1, 2, 2  # as ATen numbers the modes of sampling and of padding


def _pixels(x: Tensor) -> tuple[Tensor, torch.dtype]:
    """The image, and the type in which PyTorch computes its weights."""
    if x.dtype == torch.uint8 and x.ndim == 4:
        return x, torch.float64
    if not x.is_floating_point():
        raise Unsupported("rounds integer pixels in fixed point.\nConvert the image to floats first.")
    return wide(x), wide(x).dtype


def _in_fixed_point(x: Tensor, axis: int, places: Tensor, weights: Tensor) -> Tensor:
    """Resize one axis of bytes. `places` and `weights` have a row for each output, and the weights become 16 bits."""
    bits = ((weights.amax() * (1 << torch.arange(1, 23)) + 0.5) < 2**15).sum()
    whole = (weights * (1 << bits) + torch.where(weights < 0, -0.5, 0.5)).int()
    sums = (take(x.movedim(axis, -1), -1, places).int() * whole).sum(-1)
    resized = ((sums + (1 << (bits - 1))) >> bits).clamp(0, 255).to(x.dtype).movedim(-1, axis)
    if statically_known_true(x.shape[axis] != places.shape[0]):
        return resized
    same = take(x, axis, torch.arange(places.shape[0]).clamp(max=x.shape[axis] - 1))
    return torch.where(as_tensor(x.shape[axis], torch.int64) == places.shape[0], same, resized)


def _merged(places: Tensor, weights: Tensor) -> Tensor:
    """The weights, with all those for one pixel, at an edge, added to the first of them."""
    equal, taps = places[:, :, None] == places[:, None], torch.arange(places.shape[1])
    return torch.where((equal & (taps < taps[:, None])).any(2), 0, (equal * weights[:, None]).sum(2))


def _scale(size: int, count: int, factor: float | None, align_corners: bool, dtype: torch.dtype) -> Tensor:
    """Input pixels for each output pixel."""
    if align_corners:
        steps = as_tensor(count - 1, dtype)
        return torch.where(steps > 0, as_tensor(size - 1, dtype) / steps, 0)
    return as_tensor(1 / factor, dtype) if factor else as_tensor(size, dtype) / count


@family(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten.upsample_bicubic2d)
def interpolate(op: Any, x: Tensor, sizes: Sequence[int] | None, align_corners: bool, *factors: Any) -> Tensor:
    """Linear and cubic interpolation.

    PyTorch's decomposition subtracts neighbours, which turns an infinity into NaN.
    """
    if op._overloadname == "vec":
        sizes, factors = upsample_compute_output_size(x.shape, sizes, factors[0]), tuple(factors[0] or ())
    (x, dtype), every = _pixels(x), zip(range(2, x.ndim), sizes or (), (*factors, None, None, None), strict=False)
    for axis, count, factor in reversed(list(every)):
        size, steps = x.shape[axis], torch.arange(count, dtype=dtype)
        scale = _scale(size, count, factor, align_corners, dtype)
        place = steps * scale if align_corners else (steps + 0.5) * scale - 0.5
        if "bicubic" in op.name():
            taps = [(tap, _cubic((place - tap).abs(), -0.75)) for tap in (place.floor() + n for n in range(-1, 3))]
        else:
            place = torch.where(as_tensor(size, dtype) == count, steps, place.clamp(min=0))
            taps = [(place.floor(), 1 - (place - place.floor())), (place.floor() + 1, place - place.floor())]
        if x.dtype == torch.uint8:
            places, weights = (torch.stack(each, 1) for each in zip(*taps, strict=True))
            x = _in_fixed_point(x, axis, places := places.long().clamp(0, size - 1), _merged(places, weights))
            continue
        terms = [take(x, axis, tap.long().clamp(0, size - 1)) * along(weight, axis, x.ndim) for tap, weight in taps]
        x = sum(terms[1:], terms[0])
    return x


@family(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
def nearest(op: Any, x: Tensor, sizes: Sequence[int] | None, *factors: Any) -> Any:
    """An axis at a time, which works on channels-last images too."""
    if op._overloadname == "vec":
        sizes, factors = upsample_compute_output_size(x.shape, sizes, factors[0]), tuple(factors[0] or ())
    if x.ndim > 3 and any(factor and factor % 1 for factor in factors):
        return NotImplemented
    for axis, count, factor in zip(range(2, x.ndim), sizes or (), (*factors, None, None, None), strict=False):
        scale = _scale(x.shape[axis], count, factor, False, torch.float32)
        x = take(x, axis, (torch.arange(count) * scale).long().clamp(max=x.shape[axis] - 1))
    return x


@family(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default)
def antialiased(op: Any, x: Tensor, sizes: Sequence[int], align_corners: bool, *factors: float | None) -> Tensor:
    """Antialiased interpolation. When shrinking, the filter is stretched to cover every input pixel."""
    radius, (x, dtype) = 2 if "bicubic" in op.name() else 1, _pixels(x)
    for axis, count, factor in reversed(list(zip((-2, -1), sizes, (*factors, None, None), strict=False))):
        size = x.shape[axis]
        above, below = (size - 1, torch.sym_max(count - 1, 1)) if align_corners else (size, count)
        scale = _scale(size, count, factor, align_corners, dtype)
        stretch, centres = scale.clamp(min=1), (torch.arange(count, dtype=dtype)[:, None] + 0.5) * scale
        first = (centres - radius * stretch + 0.5).long().clamp(min=0)
        places = first + torch.arange(2 * radius * (above // below + 1) + 1)
        used = (places < size) & (places < (centres + radius * stretch + 0.5).long())
        distance = ((places.to(dtype) + 0.5 - centres) / stretch).abs()
        weights = 1 - distance if radius == 1 else _cubic(distance, -0.5)
        weights = torch.where(used & (distance < radius), weights, 0)
        weights = weights / weights.sum(1, keepdim=True)
        if x.dtype == torch.uint8:
            x = _in_fixed_point(x, axis % x.ndim, places * used, weights)
            continue
        x = x.movedim(axis, -1)
        terms = torch.where(used, take(x, -1, places * used) * weights, 0)
        x = terms.sum(-1).movedim(-1, axis)
    return x


def _cubic(x: Tensor, a: float) -> Tensor:
    """Keys' kernel."""
    return torch.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a)


@rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """`grid_sample` as a gather.

    PyTorch's decomposition gives a pixel outside the image a weight of zero, through which a NaN still leaks.
    """
    rank, points = x.ndim - 2, wide(grid).flatten(1, -2)
    places, inside, weights = as_tensor(0, torch.int64), as_tensor(True, torch.bool), as_tensor(1, points.dtype)
    for axis, size in enumerate(x.shape[2:]):
        place = points[..., rank - 1 - axis].reshape(*points.shape[:2], *[1] * rank)
        place = (place + 1) / 2 * (size - 1) if align_corners else ((place + 1) * size - 1) / 2
        if mode == _BICUBIC:
            taps = place.floor() + along(torch.arange(-1, 3), axis - rank, place.ndim)
            weights, taps = weights * _cubic((place - taps).abs(), -0.75), _padded(taps, size, padding, align_corners)
        elif mode == _NEAREST:
            taps = _padded(place, size, padding, align_corners).round()
        else:
            place = _padded(place, size, padding, align_corners)
            taps = place.floor() + along(torch.arange(2), axis - rank, place.ndim)
            weights = weights * (1 - (place - taps).abs())
        there = (taps >= 0) & (taps < size)
        places, inside = places * size + torch.where(there, taps, 0).long(), inside & there
    pixels = wide(x).flatten(2).gather(2, places.flatten(1).unsqueeze(1).expand(-1, x.shape[1], -1))
    pixels = torch.where(inside.unsqueeze(1), pixels.reshape(*x.shape[:2], *places.shape[1:]), 0)
    terms = pixels if mode == _NEAREST else pixels * weights.unsqueeze(1)
    return terms.sum(list(range(-rank, 0))).reshape(*x.shape[:2], *grid.shape[1:-1])


def _padded(place: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _REFLECTION:
        start, span = (0.0, size - 1) if align_corners else (-0.5, size)
        width = as_tensor(span, place.dtype).clamp(min=1)
        distance = (place - start).abs() % (2 * width)
        place = torch.minimum(distance, 2 * width - distance) + start
    return place.clamp(0, size - 1) if padding else place
