"""An image as a model's pixel values."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from anychip.dtypes import Array
from anychip.errors import InputError


def read_image(source: Any, mode: str = "RGB") -> Any:
    """A path or a Pillow image, turned upright."""
    from PIL import Image, ImageOps

    if isinstance(source, Image.Image):
        deep = source.mode.startswith("I")  # 16 bits, which `convert` would clip
        return (Image.fromarray((np.asarray(source) >> 8).astype(np.uint8)) if deep else source).convert(mode)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"An image is a path or a Pillow image, not a {type(source).__name__}.")
    try:
        with Image.open(source) as opened:
            return read_image(ImageOps.exif_transpose(opened), mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {source} as an image: {getattr(error, 'strerror', None) or error}.") from error


@dataclass(frozen=True)
class ImageSteps:
    """Files keep this as JSON: a field may be added, with a default, but not changed. Sizes are height and width."""

    size: tuple[int, ...] | None = None  # to resize to. A single number is for the shorter side.
    resample: int = 2  # Pillow's number for the filter
    crop: tuple[int, ...] | None = None  # from the centre
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)

    def apply(self, image: Any) -> Array:
        """[channels, height, width]"""
        from PIL import Image

        if self.size:
            side, shorter = self.size[0], min(image.size)
            wanted = [int(side * old / shorter) for old in image.size] if len(self.size) == 1 else self.size[::-1]
            if wanted[0] * wanted[1] > 1 << 27:
                raise InputError(f"An image of {image.width}x{image.height} is too narrow to be resized. Crop it.")
            image = image.resize(tuple(wanted), Image.Resampling(self.resample))
        if self.crop:
            top, left = (image.height - self.crop[0]) // 2, (image.width - self.crop[1]) // 2
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        planes = (np.atleast_3d(np.asarray(image)) * self.scale - self.mean) / self.deviation
        return np.ascontiguousarray(np.moveaxis(planes, 2, 0), np.float32)
