"""The images that a user gives a language model. Nothing here fetches a URL."""

import base64
import io
import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from anychip.errors import InputError
from anychip.preprocessing.chat import MARKER, plain
from anychip.preprocessing.images import read_image

# By a part's type, the fields that may hold its image: OpenAI's, transformers' and vLLM's.
_FIELDS = {"image_url": ("image_url",), "image": ("image", "url", "path"), "image_pil": ("image_pil",)}
_FORMATS = (
    "PNG",
    "JPEG",
    "WEBP",
    "GIF",
    "BMP",
)  # of data. Pillow's other readers are less safe, and one runs a program


def take_images(messages: Any, files: bool) -> tuple[Any, list[Any]]:
    """The messages with a `MARKER` for each image part, and those images. Without `files`, a text must be data."""
    images = []

    def marked(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if not isinstance(kind, str) or kind not in _FIELDS:
            return part
        source = next((part[name] for name in _FIELDS[kind] if part.get(name) is not None), None)
        source = source.get("url") if isinstance(source, Mapping) else source
        if source is None:
            raise InputError(f"A part of the type {kind} has no image. Give it as {_FIELDS[kind][0]!r}.")
        if (not files or kind == "image_url") and not _is_data(source):
            raise InputError("An image must be a data: URL, as data:image/png;base64,... No URL or path is opened.")
        images.append(source)
        return MARKER

    def without(message: Any) -> Any:
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), list | tuple):
            return message
        return {**message, "content": list(map(marked, message["content"]))}

    return list(map(without, plain(messages))) if isinstance(messages, list | tuple) else messages, images


def open_image(source: Any, max_pixels: int, until: ExitStack) -> Any:
    """A Pillow image of a data: URL, a path or a Pillow image. Only its header is read."""
    from PIL import Image, UnidentifiedImageError

    if not isinstance(source, str | os.PathLike | Image.Image):
        raise InputError(f"An image is a Pillow image, a path or a data: URL, not a {type(source).__name__}.")
    is_data, image = _is_data(source), source
    if isinstance(source, str) and not is_data and "://" in source[:16]:
        raise InputError("An image's URL is never fetched. Give a Pillow image, a path or a data: URL.")
    try:
        if is_data:
            image = until.enter_context(Image.open(io.BytesIO(_decoded(str(source))), formats=_FORMATS))
        elif not isinstance(source, Image.Image):
            image = until.enter_context(Image.open(source))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"An image has too many pixels, and may be a decompression bomb: {error}") from error
    except Exception as error:  # Pillow's readers have errors of many kinds
        unknown = is_data and isinstance(error, UnidentifiedImageError)
        reason = f"it is none of {', '.join(_FORMATS)}" if unknown else getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {'the data' if is_data else source!s:.200} as an image: {reason}.") from error
    assert isinstance(image, Image.Image)
    if image.width * image.height > max_pixels:
        raise InputError(
            f"An image of {image.width}x{image.height} has too many pixels: max_image_pixels is {max_pixels}."
        )
    return image


def in_rgb(image: Any, on_white: bool) -> Any:
    """Decode a Pillow image, and turn it upright."""
    from PIL import Image

    if not on_white or not ({"A", "a"} & {*image.getbands()} or "transparency" in image.info):
        return read_image(image)
    image = read_image(image, "RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _is_data(source: Any) -> bool:
    return isinstance(source, str) and source[:5].lower() == "data:"


def _decoded(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ValueError("its URL does not say base64")
    return base64.b64decode("".join(data.split()), validate=True)
