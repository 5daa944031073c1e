"""Every convolution becomes a plain one on floats in two dimensions, or a matrix product with its windows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import along, as_tensor, per_axis, take, wide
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
    if transposed:
        x, weight = _spread(x, weight, *settings), _reversed(weight, groups)
        stride, padding = [1] * rank, [0] * rank
    if rank == 3 or not x.is_floating_point():
        y = _by_windows(x, weight, stride, padding, dilation, groups)
        return y if bias is None else y + along(bias, 1, y.ndim)
    if rank == 2:
        return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0, 0], groups)
    x, weight = x.unsqueeze(2), weight.unsqueeze(2)
    return aten.convolution(x, weight, bias, [1, *stride], [0, *padding], [1, *dilation], False, [0, 0], groups)[
        :, :, 0
    ]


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
