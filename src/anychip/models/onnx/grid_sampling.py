"""ONNX's ops that read an image between its pixels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anychip.models.onnx.registry import op, require

_MODES = {"linear": "bilinear", "cubic": "bicubic"}


@op("GridSample", "com.microsoft.GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    require(x.is_floating_point(), "sampling integers")
    require(x.ndim in (4, 5), f"an input with {x.ndim - 2} spatial axes")
    return functional.grid_sample(x, grid.to(x.dtype), _MODES.get(mode, mode), padding_mode, bool(align_corners))


@op("AffineGrid", known=("size",))
def _affine_grid(theta: Tensor, size: list[Any], *, align_corners: int = 0) -> Tensor:
    return functional.affine_grid(theta, size, bool(align_corners))


@op("DeformConv")
def _deformable(
    x: Tensor, weight: Tensor, offset: Tensor, bias: Any = None, mask: Any = None, *, dilations: Any = (1, 1),
    group: int = 1, kernel_shape: Any = None, offset_group: int = 1, pads: Any = (0, 0), strides: Any = (1, 1),
) -> Tensor:  # fmt: skip
    """Each tap's samples become channels, which a pointwise convolution then sums."""
    require(x.ndim == 4, f"an input with {x.ndim - 2} spatial axes")
    taps, size = torch.arange(weight.shape[2] * weight.shape[3]).reshape(-1, 1, 1), offset.shape[2:]
    moves = offset.unflatten(1, (offset_group, -1, 2)).to(torch.promote_types(offset.dtype, torch.float32))
    rows = torch.arange(size[0])[:, None] * strides[0] - pads[0] + taps // weight.shape[3] * dilations[0]
    columns = torch.arange(size[1]) * strides[1] - pads[1] + taps % weight.shape[3] * dilations[1]
    samples = _bilinear(x.unflatten(1, (offset_group, -1)), rows + moves[:, :, :, 0], columns + moves[:, :, :, 1])
    if mask is not None:
        samples = samples * mask.unflatten(1, (offset_group, 1, -1))
    return functional.conv2d(samples.flatten(1, 3), weight.flatten(1)[:, :, None, None], bias, groups=group)


def _bilinear(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`x` [batch, groups, channels, height, width] at positions [batch, groups, ...]. Outside, it is zero."""
    (height, width), terms = x.shape[3:], []
    for row in (rows.floor(), rows.floor() + 1):
        for column in (columns.floor(), columns.floor() + 1):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = (row.long().clamp(0, height - 1) * width + column.long().clamp(0, width - 1)).flatten(2)
            pixels = x.flatten(3).gather(3, index.unsqueeze(2).expand(*x.shape[:3], -1)).unflatten(3, rows.shape[2:])
            share = ((1 - (rows - row).abs()) * (1 - (columns - column).abs())).to(x.dtype)
            terms.append(torch.where(inside.unsqueeze(2), pixels * share.unsqueeze(2), 0))
    return sum(terms[1:], terms[0])
