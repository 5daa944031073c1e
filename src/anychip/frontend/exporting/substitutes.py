"""Functions that export cannot trace and no mode sees, and what stands in for them while a model is exported."""

import builtins
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn


@contextmanager
def in_place_for(model: nn.Module) -> Iterator[None]:
    """`len` is replaced in the files that define the model's classes."""
    homes = {sys.modules.get(type(each).__module__) for each in model.modules()}
    with ExitStack() as patches:
        for home in homes:
            if home and "len" not in vars(home) and not home.__name__.startswith(("torch.", "anychip.")):
                patches.enter_context(mock.patch.object(home, "len", _length, create=True))
        patches.enter_context(mock.patch.object(torch, "set_grad_enabled", _GradMode))
        if boxes := sys.modules.get("torchvision.ops.boxes"):  # by its code, since models import it by name
            patches.enter_context(_with_code(boxes.batched_nms, _batched_nms))
            patches.enter_context(_with_code(boxes.nms, _nms))
        if detection := sys.modules.get("torchvision.models.detection._utils"):
            patches.enter_context(mock.patch.object(detection.BoxCoder, "decode", _decode))
        yield


@contextmanager
def _with_code(function: Any, like: Any) -> Iterator[None]:
    own, function.__code__ = function.__code__, like.__code__
    try:
        yield
    finally:
        function.__code__ = own


class _GradMode(torch.set_grad_enabled):
    """It leaves no trace if it changes nothing. PyTorch 2.13 cannot export `no_grad` beside nested control flow."""

    def __init__(self, mode: bool):
        self.prev = self.mode = mode
        if mode != torch.is_grad_enabled():
            super().__init__(mode)


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.ndim and not isinstance(x.shape[0], int) else builtins.len(x)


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
