"""Every convolution becomes plain ones on floats in two dimensions, or a matrix product with its windows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anychip.core.sizes import ceil_div
from anychip.frontend.decompositions.axes import along, as_tensor, is_static, per_axis, take, wide
from anychip.frontend.decompositions.registry import aten, rule


@rule(aten.convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    rank = x.ndim - 2
    given = [list(values) for values in (stride, padding, dilation, output_padding)]
    stride, padding, dilation, output_padding = settings = [per_axis(values, rank) for values in given]
    if rank == 2 and x.is_floating_point() and not transposed and settings == given:
        return NotImplemented
    if transposed and x.is_floating_point() and is_static(*weight.shape) and max(dilation) == 1 < max(stride):
        return _by_phases(x, weight, bias, stride, padding, output_padding, groups)
    if transposed:
        x, weight = _spread(x, weight, *settings), _reversed(weight, groups)
        stride, padding = [1] * rank, [0] * rank
    if not x.is_floating_point() or (rank == 3 and not is_static(*weight.shape)):
        y = _by_windows(x, weight, stride, padding, dilation, groups)
        return y if bias is None else y + along(bias, 1, y.ndim)
    if rank == 3:
        return _by_planes(x, weight, bias, stride, padding, dilation, groups)
    if rank == 2:
        return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0, 0], groups)
    x, weight = x.unsqueeze(2), weight.unsqueeze(2)
    return aten.convolution(x, weight, bias, [1, *stride], [0, *padding], [1, *dilation], False, [0, 0], groups)[
        :, :, 0
    ]


def _by_phases(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    extra: Sequence[int],
    groups: int,
) -> Tensor:
    """A transposed convolution as plain ones, whose results are interleaved, so that no product is with a zero.

    Along an axis, the results that lie a stride apart use the same taps. Such phases share a convolution if they have
    equally many.
    """
    rank, kernel, outputs = len(stride), weight.shape[2:], weight.shape[1] * groups
    weight = torch.unflatten(weight, 0, (groups, -1))
    axes = list(zip(kernel, stride, padding, extra, strict=True))
    beyond = [max(ceil_div(taps - margin + more, step) - 1, 0) for taps, step, margin, more in axes]
    image = [size + more for size, more in zip(x.shape[2:], beyond, strict=True)]

    def convolved(phases: Sequence[range]) -> Tensor:
        """[batch, *image, *phases, outputs]"""
        taps = [len(range(each[0], size, step)) for each, size, step in zip(phases, kernel, stride, strict=True)]
        counts, part = [len(each) for each in phases], weight
        if 0 in taps:
            return (x.new_zeros(outputs) if bias is None else bias).expand(x.shape[0], *image, *counts, outputs)
        for axis in reversed(range(rank)):
            places = torch.arange(taps[axis] - 1, -1, -1) * stride[axis] + phases[axis][0]
            part = take(part, 3 + axis, torch.arange(counts[axis])[:, None] + places)
        part = part.permute(0, *range(3, 3 + 2 * rank, 2), 2, 1, *range(4, 4 + 2 * rank, 2))
        part = part.reshape(outputs * math.prod(counts), weight.shape[1], *taps)
        shift = None if bias is None else bias.reshape(groups, 1, -1).expand(-1, math.prod(counts), -1).flatten()
        margins = [margin for axis in reversed(range(rank)) for margin in (taps[axis] - 1, beyond[axis])]
        y = _plain(x, margins, part, shift, groups).movedim(1, -1)
        return torch.unflatten(y, -1, (groups, *counts, -1)).movedim(1 + rank, -2).flatten(-2)

    def joined(chosen: Sequence[range]) -> Tensor:
        if (axis := len(chosen)) == rank:
            return convolved(chosen)
        bounds = itertools.pairwise(sorted({0, kernel[axis] % stride[axis], stride[axis]}))
        return torch.cat([joined([*chosen, range(*each)]) for each in bounds], 1 + rank + axis)

    y = joined([]).permute(0, 1 + 2 * rank, *(n for axis in range(1, 1 + rank) for n in (axis, axis + rank)))
    y = y.reshape(x.shape[0], outputs, *(size * step for size, step in zip(image, stride, strict=True)))
    for axis, (taps, step, margin, more) in enumerate(axes, 2):
        y = aten.slice.Tensor(y, axis, margin, (x.shape[axis] - 1) * step + taps - margin + more)
    return y


def _plain(x: Tensor, margins: list[int], weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """With steps of one. The padding comes just before the op in two dimensions, where a pass looks for it."""
    if x.ndim == 3:
        return _plain(x.unsqueeze(2), margins, weight.unsqueeze(2), bias, groups)[:, :, 0]
    x = torch.constant_pad_nd(x, margins)
    if x.ndim == 5:
        return _by_planes(x, weight, bias, [1] * 3, [0] * 3, [1] * 3, groups)
    y: Tensor = aten.convolution(x, weight, bias, [1, 1], [0, 0], [1, 1], False, [0, 0], groups)
    return y


def _by_planes(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """A convolution of volumes as one of images, each of which has the channels of all the planes under a window."""
    taps, x = weight.shape[2], torch.constant_pad_nd(x, [0, 0, 0, 0, padding[0], padding[0]])
    depth = (x.shape[2] - dilation[0] * (taps - 1) - 1) // stride[0] + 1
    planes = take(x, 2, torch.arange(depth)[:, None] * stride[0] + torch.arange(taps) * dilation[0])
    images = planes.unflatten(1, (groups, -1)).permute(0, 3, 1, 4, 2, 5, 6).flatten(2, 4).flatten(0, 1)
    filters = weight.transpose(1, 2).flatten(1, 2)
    y: Tensor = aten.convolution(images, filters, bias, stride[1:], padding[1:], dilation[1:], False, [0, 0], groups)
    return torch.unflatten(y, 0, (x.shape[0], depth)).transpose(1, 2)


def _spread(x: Tensor, weight: Tensor, *settings: Sequence[int]) -> Tensor:
    """The input of the plain convolution that equals a transposed one: padded, with zeros between its elements."""
    for axis, (stride, padding, dilation, extra) in enumerate(zip(*settings, strict=True), 2):
        margin, last = dilation * (weight.shape[axis] - 1) - padding, (x.shape[axis] - 1) * stride
        places = torch.arange(last + 1 + 2 * margin + extra) - margin
        sources = torch.div(places, stride, rounding_mode="trunc")
        filled = (places >= 0) & (places <= last) & (sources * stride == places)
        x = torch.where(along(filled, axis, x.ndim), take(x, axis, sources * filled), as_tensor(0, x.dtype))
    return x


def _reversed(weight: Tensor, groups: int) -> Tensor:
    return torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))


def _by_windows(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> Tensor:
    x, rank = torch.constant_pad_nd(wide(x), [margin for margin in padding[::-1] for _ in range(2)]), len(stride)
    indices = []
    for axis, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        starts = torch.arange((size - dilation[axis] * (kernel - 1) - 1) // stride[axis] + 1) * stride[axis]
        taps = torch.arange(kernel) * dilation[axis]
        indices.append(along(taps, axis, 2 * rank) + along(starts, rank + axis, 2 * rank))
    windows = aten.index.Tensor(x, [None, None, *indices])  # [batch, channels, *taps, *outputs]
    columns = windows.flatten(-rank).unflatten(1, (groups, -1)).flatten(2, -2)
    y: Tensor = wide(weight).flatten(1).unflatten(0, (groups, -1)) @ columns
    return y.reshape(x.shape[0], weight.shape[0], *windows.shape[-rank:])
