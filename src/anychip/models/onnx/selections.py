"""ONNX's ops that select by values, and those for regions of images."""

from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions import detection
from anychip.frontend.decompositions.axes import wide
from anychip.models.onnx.registry import Context, op, require

op("NonZero")(lambda x: x.nonzero().T)


@op("Compress")
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    return x.index_select(axis, condition[: x.shape[axis]].nonzero()[:, 0])


@op("Unique")
def _unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    x, axis = (x.flatten(), None) if axis is None else (x, axis % x.ndim)
    values, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True, dim=axis)
    places = torch.arange(inverse.shape[0])
    firsts = torch.zeros_like(counts).scatter_reduce(0, inverse, places, "amin", include_self=False)
    if sorted:
        return [values, firsts, inverse, counts]
    order = firsts.argsort()
    ranks = torch.zeros_like(order).scatter(0, order, torch.arange(order.shape[0]))
    return [values.index_select(axis or 0, order), firsts[order], ranks[inverse], counts[order]]


@op("NonMaxSuppression")
def _suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Any = None,
    overlap: Any = None,
    least: Any = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    """Each class of each image is a group, and keeps `most` boxes. The results go by group, and then by score."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = torch.cat([torch.minimum(first, second), torch.maximum(first, second)], -1)
    is_candidate = torch.ones_like(scores, dtype=torch.bool) if least is None else scores > least.reshape(())
    image, kind, box = (places := is_candidate.nonzero()).unbind(1)
    groups, limit = image * scores.shape[1] + kind, 0.0 if overlap is None else overlap.reshape(())
    kept = detection.suppress(corners[image, box], scores[image, kind, box], groups, limit)
    groups, order = groups[kept].sort(stable=True)
    counts = torch.zeros(scores.shape[0] * scores.shape[1], dtype=torch.int64).scatter_add(
        0, groups, torch.ones_like(groups)
    )
    ranks = torch.arange(groups.shape[0]) - (counts.cumsum(0) - counts)[groups]
    return places[kept[order][ranks < (0 if most is None else most.reshape(()))]]


@op("RoiAlign")
def _roi_align(
    x: Tensor, boxes: Tensor, images: Tensor, *, context: Context, coordinate_transformation_mode: str = "",
    mode: str = "avg", output_height: int = 1, output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1,
) -> Tensor:  # fmt: skip
    require(mode in ("avg", "max"), f"the mode {mode}")
    aligned = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else context.opset >= 16
    regions = torch.cat([images[:, None], wide(boxes)], 1)
    return detection.roi_align(
        x, regions, spatial_scale, output_height, output_width, sampling_ratio, aligned, mode == "max"
    )
