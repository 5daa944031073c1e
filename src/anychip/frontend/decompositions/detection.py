"""Non-maximum suppression and RoI align, as torchvision defines them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import take, wide
from anychip.frontend.decompositions.registry import Rule, at_export

_TILE = 256  # boxes that one turn decides on


def rules() -> dict[Any, Rule]:
    """The rules for export. The ops exist only once torchvision has been imported."""
    ops: Any = torch.ops.torchvision
    if not hasattr(ops, "nms"):
        return {}
    return {
        ops.nms.default: lambda boxes, scores, limit: suppress(boxes, scores, None, limit),
        ops.roi_align.default: roi_align,
    }


def suppress(boxes: Tensor, scores: Tensor, groups: Tensor | None, limit: float | Tensor) -> Tensor:
    """The boxes that no better one of their group overlaps by more than `limit`, the best first.

    Greedy suppression is sequential, but the boxes of a tile can be settled together, and then remove all later ones.
    """
    order = scores.sort(descending=True, stable=True).indices
    groups = torch.zeros_like(order) if groups is None else take(groups, 0, order)
    columns = [column.contiguous() for column in take(wide(boxes), 0, order).T.unbind()]
    bound = torch.zeros((), dtype=columns[0].dtype) + limit
    start = torch.zeros((), dtype=torch.int64), torch.ones_like(order, dtype=torch.bool)
    _, alive = torch.ops.higher_order.while_loop(_has_more, _settle_tile, start, (bound, groups, *columns))
    return take(order, 0, alive.nonzero()[:, 0])


@torch.library.custom_op("anychip_export::batched_nms", mutates_args=())
def batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor | None, limit: float) -> Tensor:
    return suppress(boxes, scores, groups, limit)


@batched_nms.register_fake
def _some_boxes(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


at_export(batched_nms._opoverload)(suppress)


def _has_more(first: Tensor, alive: Tensor, *_: Tensor) -> Tensor:
    return first < alive.shape[0]


def _settle_tile(first: Tensor, alive: Tensor, limit: Tensor, *boxes: Tensor) -> tuple[Tensor, Tensor]:
    places = first + torch.arange(_TILE)
    standing, *tile = map(partial(take, axis=0, index=places.clamp(max=alive.shape[0] - 1)), (alive, *boxes))
    standing = standing & (places < alive.shape[0])
    beaten = _overlaps(tile, tile, limit) & (places[:, None] > places)
    start = torch.ones((), dtype=torch.bool), standing.clone()
    _, kept = torch.ops.higher_order.while_loop(lambda changed, *_: changed.clone(), _vote, start, (standing, beaten))
    is_later = torch.arange(alive.shape[0])[:, None] > places
    return first + _TILE, alive & ~(_overlaps(boxes, tile, limit) & is_later & kept).any(1)


def _vote(changed: Tensor, kept: Tensor, standing: Tensor, beaten: Tensor) -> tuple[Tensor, Tensor]:
    """Keep the boxes that no kept one beats. After n votes the first n are right, and mostly all after a few."""
    new = standing & ~(beaten & kept).any(1)
    return (new != kept).any(), new


def _overlaps(rows: Any, columns: Any, limit: Tensor) -> Tensor:
    """Whether the intersection over the union exceeds `limit`. Each side has its groups, and then its four edges."""
    (group, left, top, right, bottom), (other, *edges) = (x[:, None] for x in rows), columns
    width = (torch.minimum(right, edges[2]) - torch.maximum(left, edges[0])).clamp(min=0)
    shared = width * (torch.minimum(bottom, edges[3]) - torch.maximum(top, edges[1])).clamp(min=0)
    areas = (right - left) * (bottom - top) + (edges[2] - edges[0]) * (edges[3] - edges[1])
    return (shared / (areas - shared) > limit) & (group == other)  # type: ignore[no-any-return]


def roi_align(
    x: Tensor, regions: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool, peak: bool = False
) -> Tensor:
    """Each of `regions` has an image's number and four edges. With `peak`, a bin has its greatest term, as in ONNX."""
    image, *edges = wide(regions).unbind(1)
    left, top, right, bottom = (edge * scale - 0.5 * aligned for edge in edges)
    rows, down = _samples(top, bottom, height, x.shape[2], ratio, aligned, peak)
    columns, across = _samples(left, right, width, x.shape[3], ratio, aligned, peak)
    rows = (rows + image.long()[:, None, None] * x.shape[2]) * x.shape[3]
    places, weights = (
        a[:, :, None, :, None] + b[:, None, :, None, :] if is_sum else a[:, :, None, :, None] * b[:, None, :, None, :]
        for a, b, is_sum in ((rows, columns, True), (down, across, False))
    )
    pixels = wide(take(x.permute(0, 2, 3, 1).flatten(0, 2), 0, places))
    terms = torch.where(weights[..., None] > 0, pixels * weights[..., None], 0)
    if peak:
        return torch.where(weights.isnan()[..., None], -torch.inf, terms).amax((3, 4)).permute(0, 3, 1, 2).to(x.dtype)
    return terms.sum((3, 4)).permute(0, 3, 1, 2).to(x.dtype).contiguous()


def _samples(
    start: Tensor, end: Tensor, bins: int, size: int, ratio: int, aligned: bool, peak: bool
) -> tuple[Tensor, Tensor]:
    """The pixels that each region's bins read along one axis, and their weights. One that a region lacks is NaN."""
    step = (end - start if aligned else (end - start).clamp(min=1))[:, None, None] / bins
    counts, most = torch.full_like(step, ratio), ratio
    if ratio <= 0:
        counts = step.ceil().clamp(min=0)
        most = torch.cat([counts.flatten(), counts.new_ones(1)]).amax().long().item()  # type: ignore[assignment]
        torch._check(most >= 1)
    numbers, divisor = torch.arange(most, dtype=step.dtype), counts.clamp(min=1)
    points = (
        start[:, None, None] + torch.arange(bins, dtype=step.dtype)[:, None] * step + (numbers + 0.5) * step / divisor
    )
    share = ((points >= -1) & (points <= size)) / (1 if peak else divisor)
    share = torch.where(numbers < counts.clamp(min=int(peak)), share, torch.nan)
    points = points.nan_to_num().clamp(0, size - 1)
    low = points.floor()
    pixels = torch.stack([low.long(), (low.long() + 1).clamp(max=size - 1)], -1)
    return pixels.flatten(2), torch.stack([(1 - (points - low)) * share, (points - low) * share], -1).flatten(2)
