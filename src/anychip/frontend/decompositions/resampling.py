"""Interpolation and grid sampling as gathers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import as_tensor, take, wide
from anychip.frontend.decompositions.registry import Unsupported, aten, family, from_pytorch

from_pytorch(aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten.upsample_trilinear3d, aten.grid_sampler_2d)


@family(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default)
def antialiased(op: Any, x: Tensor, sizes: Sequence[int], align_corners: bool, *factors: float | None) -> Tensor:
    """When shrinking, the filter is stretched to cover every input pixel."""
    if not x.is_floating_point():
        raise Unsupported("rounds integer pixels in fixed point.\nConvert the image to floats first.")
    radius, x = 2 if "bicubic" in op.name() else 1, wide(x)
    for axis, count, factor in zip((-2, -1), sizes, (*factors, None, None), strict=False):
        size = x.shape[axis]
        above, below = (size - 1, torch.sym_max(count - 1, 1)) if align_corners else (size, count)
        scale = as_tensor(1 / factor, x.dtype) if factor and not align_corners else as_tensor(above, x.dtype) / below
        scale = scale * as_tensor(count, x.dtype).gt(1) if align_corners else scale
        stretch, centres = scale.clamp(min=1), (torch.arange(count)[:, None] + 0.5) * scale
        first = (centres - radius * stretch + 0.5).long().clamp(min=0)
        places = first + torch.arange(2 * radius * (above // below + 1) + 1)
        used = (places < size) & (places < (centres + radius * stretch + 0.5).long())
        distance = ((places + 0.5 - centres) / stretch).abs()
        weights = torch.where(used & (distance < radius), 1 - distance if radius == 1 else _cubic(distance), 0)
        x = x.movedim(axis, -1)
        terms = torch.where(used, take(x, -1, places * used) * (weights / weights.sum(1, keepdim=True)), 0)
        x = terms.sum(-1).movedim(-1, axis)
    return x


def _cubic(x: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5."""
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
