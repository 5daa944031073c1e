"""What stands in for parts of torchvision's detectors while a model is exported."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@contextmanager
def in_place() -> Iterator[None]:
    with ExitStack() as patches:
        if boxes := sys.modules.get("torchvision.ops.boxes"):  # by its code, since models import it by name
            patches.enter_context(_with_code(boxes.batched_nms, _batched_nms))
            patches.enter_context(_with_code(boxes.nms, _nms))
        if detection := sys.modules.get("torchvision.models.detection._utils"):
            patches.enter_context(mock.patch.object(detection.BoxCoder, "decode", _decode))
        if ssd := sys.modules.get("torchvision.models.detection.ssd"):
            patches.enter_context(mock.patch.object(ssd.SSD, "postprocess_detections", _all_classes_at_once))
        yield


@contextmanager
def _with_code(function: Any, like: Any) -> Iterator[None]:
    own, function.__code__ = function.__code__, like.__code__
    try:
        yield
    finally:
        function.__code__ = own


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    """It chooses between two equal methods by the number of boxes."""
    return torch.ops.anychip_export.batched_nms(boxes, scores, idxs, iou_threshold)


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Any:
    """torchvision 0.28 tells export that it keeps two boxes or more."""
    return torch.ops.anychip_export.batched_nms(boxes, scores, None, iou_threshold)


def _decode(coder: Any, codes: Tensor, boxes: list[Tensor]) -> Any:
    """It reshapes only if there are boxes."""
    every = torch.cat(boxes)
    count = codes.shape[1:].numel() // 4
    return coder.decode_single(codes.flatten(1), every).reshape(every.shape[0], count, 4)


def _all_classes_at_once(ssd: Any, heads: Mapping[str, Tensor], anchors: list[Tensor], sizes: list[Any]) -> Any:
    """SSD selects and sorts for each class in turn, which for 90 classes would be as many copies of that code."""
    found, clip = [], sys.modules["torchvision.ops.boxes"].clip_boxes_to_image
    for codes, logits, priors, size in zip(heads["bbox_regression"], heads["cls_logits"], anchors, sizes, strict=True):
        best = logits.softmax(-1).T[1:].topk(min(ssd.topk_candidates, logits.shape[0]))
        labels, ranks = (best.values > ssd.score_thresh).nonzero().unbind(1)
        boxes = clip(ssd.box_coder.decode_single(codes, priors), size)[best.indices[labels, ranks]]
        scores = best.values[labels, ranks]
        kept = _batched_nms(boxes, scores, labels, ssd.nms_thresh)[: ssd.detections_per_img]
        found.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept] + 1})
    return found
