"""A photo with its boxes or its masks drawn on it."""

import colorsys
import zlib
from collections.abc import Sequence
from typing import Any

from anychip.pipelines.task import Answer


def with_boxes(photo: Any, boxes: Sequence[Answer]) -> Any:
    from PIL import ImageDraw

    picture = photo.convert("RGB")
    for each in boxes:
        left, top, right, bottom = (each["box"][name] for name in ("xmin", "ymin", "xmax", "ymax"))
        colour = _colour(each["label"])
        ImageDraw.Draw(picture).rectangle((left, top, right, bottom), outline=colour, width=_font_size(picture) // 6)
        _caption(picture, each, left, top, colour)
    return picture


def with_masks(photo: Any, masks: Sequence[Answer]) -> Any:
    picture = photo.convert("RGB")
    colours = [_colour(each["label"], number) for number, each in enumerate(masks)]
    for each, colour in zip(masks, colours, strict=True):
        picture.paste(colour, mask=each["mask"].point(lambda level: level // 2))
    for each, colour in zip(masks, colours, strict=True):
        left, top, _, _ = each["mask"].getbbox()
        _caption(picture, each, left, top, colour)
    return picture


def _caption(picture: Any, found: Answer, left: int, top: int, colour: tuple[int, ...]) -> None:
    from PIL import ImageDraw, ImageFont

    text = found["label"] + ("" if found["score"] is None else f" {found['score']:.2f}")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(_font_size(picture))
    _, _, width, height = draw.textbbox((0, 0), text, font)
    left, top = int(max(min(left, picture.width - width - 4), 0)), int(max(min(top, picture.height - height - 2), 0))
    draw.rectangle((left, top, left + width + 4, top + height + 2), colour)
    draw.text((left + 2, top), text, "black", font)


def _font_size(picture: Any) -> int:
    return max(int(max(picture.size)) // 50, 12)


def _colour(label: str, instance: int = 0) -> tuple[int, ...]:
    """A light colour, on which black can be read."""
    hue = (zlib.crc32(label.encode()) / 2**32 + instance * 0.382) % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.6, 1))
