"""How a detector's or a segmenter's outputs are read.

Of the ways that a file can hold, the one that gives the processor's own results for random outputs is kept.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from anychip.core.dtypes import Array
from anychip.models.huggingface.preprocessing import UnsupportedError
from anychip.preprocessing.regions import Detector, Segmenter
from anychip.support.progress import log

_SIZE, _QUERIES, _CLASSES = (23, 37), 400, 7  # more queries than any processor keeps
_DETECTORS = (Detector("softmax"), Detector("sigmoid"), Detector("sigmoid", 100), Detector("sigmoid", 300))
_QUERY_OUTPUTS = (("logits", "pred_masks"), ("class_queries_logits", "masks_queries_logits"))


def region_settings(processor: Any, task: str, outputs: set[str]) -> dict[str, Any]:
    """The fields of `Metadata` for a model with these outputs. Raises `UnsupportedError` if no way fits."""
    if task == "detect":
        ways = _DETECTORS if {"logits", "pred_boxes"} <= outputs else ()
        return {"detector": _first(iter(ways), _check_boxes, processor, "boxes")}
    return {"segmenter": _first(_segmenters(outputs), _check_masks, processor, "masks")}


def _segmenters(outputs: set[str]) -> Iterator[Segmenter]:
    queried = [names for names in _QUERY_OUTPUTS if {*names} <= outputs]
    yield from (Segmenter(*names, side) for names in queried for side in (None, 384))
    if "logits" in outputs and not queried:
        yield Segmenter("logits")


def _first(ways: Iterator[Any], check: Callable[[Any, Any], None], processor: Any, kind: str) -> Any:
    for way in ways:
        try:
            check(way, processor)
        except Exception:  # each processor reads outputs of its own
            log.debug("%s does not fit", way, exc_info=True)
        else:
            return way
    raise UnsupportedError(f"its {type(processor).__name__} finds {kind} in a way that a file cannot hold")


def _random(**shapes: tuple[int, ...]) -> tuple[dict[str, Array], Any]:
    """Outputs for one image, as we take them and as a processor does."""
    random = np.random.default_rng(0)
    arrays = {name: 3 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return arrays, SimpleNamespace(**{name: torch.tensor(array[None]) for name, array in arrays.items()})


def _check_boxes(detector: Detector, processor: Any) -> None:
    ours, theirs = _random(logits=(_QUERIES, _CLASSES), pred_boxes=(_QUERIES, 4))
    (wanted,) = processor.post_process_object_detection(theirs, 0.3, torch.tensor([_SIZE]))
    found = zip(*detector.boxes(ours, _SIZE, 0.3), strict=True)
    for name, values in zip(("labels", "scores", "boxes"), found, strict=True):
        np.testing.assert_allclose(np.array(values), wanted[name], atol=1e-3)


def _check_masks(segmenter: Segmenter, processor: Any) -> None:
    shapes: dict[str, tuple[int, ...]] = {segmenter.classes: (_CLASSES, 9, 11)}
    if segmenter.masks:
        shapes = {segmenter.classes: (12, _CLASSES), segmenter.masks: (12, 9, 11)}
    ours, theirs = _random(**shapes)
    (wanted,) = processor.post_process_semantic_segmentation(theirs, target_sizes=[_SIZE])
    found = sum(mask.label * mask.pixels for mask in segmenter.semantic(ours, _SIZE))
    np.testing.assert_array_less(np.mean(found != wanted.numpy()), 0.005)
    if not segmenter.masks:
        return
    limits = {"threshold": 0.6, "mask_threshold": 0.5, "overlap_mask_area_threshold": 0.2}
    (wanted,) = processor.post_process_panoptic_segmentation(
        theirs, **limits, label_ids_to_fuse=set(), target_sizes=[_SIZE]
    )
    masks = segmenter.panoptic(ours, _SIZE, *limits.values())
    np.testing.assert_equal([mask.label for mask in masks], [each["label_id"] for each in wanted["segments_info"]])
    found = sum(number * mask.pixels for number, mask in enumerate(masks, 1))
    np.testing.assert_array_less(np.mean(found != wanted["segmentation"].numpy()), 0.005)
