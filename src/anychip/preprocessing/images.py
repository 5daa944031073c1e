"""An image as a model's pixel values."""

import os
from contextlib import nullcontext
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, field

from anychip.core.dtypes import Array
from anychip.errors import InputError

_Side = Annotated[int, Meta(gt=0)]


def read_image(source: Any, mode: str = "RGB") -> Any:
    """A path or a Pillow image, turned upright, in 8 bits. Transparency is dropped, as by transformers' pipelines."""
    from PIL import Image, ImageOps

    is_path = isinstance(source, str | os.PathLike)
    if not is_path and not isinstance(source, Image.Image):
        raise InputError(f"An image is a path or a Pillow image, not a {type(source).__name__}.")
    try:
        with Image.open(source) if is_path else nullcontext(source) as opened:
            opened.load()
            if not opened.width or not opened.height:
                raise ValueError("it has no pixels")
            upright: Any = ImageOps.exif_transpose(opened)
            if upright.mode.startswith(("I", "F")):  # which `convert` would clip
                upright = Image.fromarray(_in_8_bits(np.asarray(upright)))
            return upright.convert(mode)
    except Exception as error:  # Pillow's decoders have errors of many kinds
        reason = getattr(error, "strerror", None) or str(error) or "it is closed or damaged"
        raise InputError(f"Cannot read {source if is_path else 'the data'} as an image: {reason}.") from error


def _in_8_bits(values: Array) -> Array:
    """Convert an image to 8 bits.

    A deep image does not say which value is white. Fractions go up to 1, and whole numbers to 255 or 65,535.

    One that stays within 12 bits would be all but black in 16, so it is refused.
    """
    minimum, maximum = values.min(), values.max()
    if values.dtype.kind == "f" and minimum >= 0 and maximum <= 1:
        return np.asarray(np.rint(values * 255), np.uint8)
    if minimum >= 0 and (maximum < 1 << 8 or 1 << 12 <= maximum < 1 << 16) and np.array_equal(values, np.rint(values)):
        return (values.astype(np.uint16) >> (8 if maximum > 255 else 0)).astype(np.uint8)
    raise ValueError(f"its values run from {minimum:g} to {maximum:g}, so white is not known. Convert it to 8 bits")


class ImageTransform(Struct, frozen=True):
    """An image processor's transform: resize, crop, scale and normalise. Sizes are height and width."""

    # To resize to. A single number is for the shorter side.
    size: Annotated[tuple[_Side, ...], Meta(max_length=2)] | None = field(name="size", default=None)
    resample: Annotated[int, Meta(ge=0, le=5)] = field(name="resample", default=2)  # Pillow's number for the filter
    crop: Annotated[tuple[_Side, ...], Meta(min_length=2, max_length=2)] | None = field(
        name="crop", default=None
    )  # from the centre
    scale: float = field(name="scale", default=1.0)
    mean: tuple[float, ...] = field(name="mean", default=(0.0,))
    deviation: tuple[float, ...] = field(name="std", default=(1.0,))
    # Which resizing by the shorter side must not pass.
    longest_edge: _Side | None = field(name="longest_edge", default=None)
    mode: str = field(name="mode", default="RGB")  # Pillow's
    # An odd margin is halved to an even number, as by torchvision, and not downwards.
    round_crop: bool = field(name="round_crop", default=False)
    # That resized sides are multiples of. They are rounded up, unless `round_down`.
    size_divisor: _Side = field(name="size_divisor", default=1)
    round_down: bool = field(name="round_down", default=False)
    flip_channels: bool = field(name="flip_channels", default=False)  # to blue, green and red

    def apply(self, source: Any) -> Array:
        """A path or a Pillow image, as [channels, height, width]."""
        return self.normalized(np.asarray(self.resized(read_image(source, self.mode))))

    def resized(self, image: Any) -> Any:
        """A Pillow image, resized and cropped."""
        from PIL import Image

        if self.size:
            wanted = self._scaled(image.size, self.size[0]) if len(self.size) == 1 else self.size[::-1]
            spare = 0 if self.round_down else self.size_divisor - 1
            wanted = tuple((side + spare) // self.size_divisor * self.size_divisor for side in wanted)
            if not 0 < wanted[0] * wanted[1] <= 1 << 27:
                raise InputError(f"An image of {image.width}x{image.height} is too narrow to be resized. Crop it.")
            image = image.resize(wanted, Image.Resampling(self.resample))
        if self.crop:
            margins = image.height - self.crop[0], image.width - self.crop[1]
            top, left = (round(margin / 2) if self.round_crop else margin // 2 for margin in margins)
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        return image

    def normalized(self, pixels: Array) -> Array:
        """[height, width, channels] in bytes, as [channels, height, width]."""
        planes = (np.atleast_3d(pixels) * self.scale - self.mean) / self.deviation
        return np.ascontiguousarray(np.moveaxis(planes, 2, 0)[:: -1 if self.flip_channels else 1], np.float32)

    def _scaled(self, size: tuple[int, ...], side: float) -> tuple[int, ...]:
        shorter, longer = sorted(size)
        if self.longest_edge and longer / shorter * side > self.longest_edge:
            side = self.longest_edge * shorter / longer
        if round(side) == shorter:
            return size
        return tuple(round(side) if old == shorter else int(side * old / shorter) for old in size)
