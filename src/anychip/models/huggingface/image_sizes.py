"""The sizes to compile a vision model for, where the model takes any and its image processor decides."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from PIL import Image

from anychip.frontend.subject import Axis, Subject
from anychip.models.huggingface import preprocessing

_FIND_REGIONS = ("ForObjectDetection", "Segmentation")
_SMALL = (256, 320)  # an example, for sides that are dynamic


def processor_sized(subject: Subject, example: dict[str, Any], axes: dict[str, Any]) -> None:
    """Change an invented example, and its dynamic axes. Sides are dynamic if they follow those of the photo."""
    pixels, finds_regions = example.get("pixel_values"), type(subject.model).__name__.endswith(_FIND_REGIONS)
    if pixels is None or len(example) > 1 or pixels.ndim != 4 or not (finds_regions or _interpolates(subject.model)):
        return
    sizes = set[tuple[int, ...]]()
    with suppress(Exception):  # then the file takes no images, and `add_preprocessing` says why
        processor = preprocessing.image_processor(subject)
        photos = (Image.new("RGB", size) for size in ((64, 48), (48, 64)))
        sizes = {preprocessing.pixel_values(processor, photo).shape[1:] for photo in photos}
    if not sizes or sizes == {pixels.shape[2:]} or (len(sizes) > 1 and not finds_regions):
        return
    shape = *pixels.shape[:2], *(_SMALL if len(sizes) > 1 else min(sizes))
    example["pixel_values"] = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(pixels.dtype)
    if len(sizes) > 1:
        axes["pixel_values"] |= {2: Axis("height", may_be_fixed=True), 3: Axis("width", may_be_fixed=True)}


def _interpolates(model: Any) -> bool:
    """Whether it fits its position embeddings to any size without being asked, as DINOv2 does."""
    parts = list(model.modules())
    can = any(hasattr(part, "interpolate_pos_encoding") for part in parts)
    return can and not any("interpolate_pos_encoding" in inspect.signature(part.forward).parameters for part in parts)
