"""The images of a prompt, within the user's limits, as inputs that the vision tower embeds when they are needed."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np

from anychip.artifact import Artifact
from anychip.checkpoints.folder_settings import require_steps
from anychip.core.dtypes import Array
from anychip.core.paging import EMBEDDINGS
from anychip.core.records import replace
from anychip.errors import InputError
from anychip.generation.sequence import Embedded, digest_of
from anychip.preprocessing import image_parts, image_prompts
from anychip.preprocessing.image_prompts import Block
from anychip.preprocessing.vision import PIXELS, Piece, VisionSettings
from anychip.support.options import checked, whole

MAX_IMAGES, MAX_PIXELS = 32, 1 << 26
_Positive = Annotated[int, whole(1)]


@dataclass(frozen=True)
class ImageReader:
    """The reader of one model's images. `settings` is `None` if it takes none."""

    artifact: Artifact
    settings: VisionSettings | None
    max_images: int
    max_pixels: int

    @staticmethod
    def of(artifact: Artifact, counts: Any, max_pixels: Any, resizing: Any) -> "ImageReader":
        """From `LLM`'s `limit_mm_per_prompt`, `max_image_pixels` and `mm_processor_kwargs`."""
        assert artifact.manifest.generation is not None
        settings = artifact.manifest.generation.vision
        counts = _numbers("limit_mm_per_prompt", counts, ("image", "video", "audio"), 0)
        known = ("min_pixels", "max_pixels") if settings and settings.resizing == "area" else ()
        if (resizing := _numbers("mm_processor_kwargs", resizing, known, 1)) and settings:
            settings = replace(settings, **resizing)
        max_pixels = checked(
            "max_image_pixels", MAX_PIXELS if max_pixels is None else max_pixels, _Positive, InputError
        )
        return ImageReader(artifact, settings, counts.get("image", MAX_IMAGES), max_pixels)

    def require(self, count: int) -> VisionSettings:
        """Refuse so many images, unless the model takes them."""
        assert self.artifact.manifest.generation is not None
        if self.settings is None:
            reason = self.artifact.manifest.generation.cannot_see or "it reads only text"
            raise InputError(f"This model takes no images: {reason}.")
        if count > self.max_images:
            raise InputError(f"The prompt has {count} images, and limit_mm_per_prompt allows {self.max_images}.")
        require_steps(self.artifact)
        return self.settings

    def for_text(self, tokens: list[int], id_of: Callable[[str], int | None]) -> tuple[Embedded, ...]:
        """Refuse placeholders in a prompt without images. If it sees ahead, it is like an image that is all text."""
        if (settings := self.settings) is None:
            return ()
        marks = {settings.token_id, id_of(settings.placeholder)}
        image_prompts.require_placeholders(settings, sum(token in marks for token in tokens), 0)
        if settings.bidirectional != "prompt":
            return ()
        (width,) = (spec.shape[1] for spec in self.artifact.step().signature.inputs if spec.name == EMBEDDINGS)
        zeros = partial(np.zeros, (len(tokens), int(width)), np.float32)
        return (self._embedded(tokens, Block(0, np.ones(len(tokens), bool), ()), zeros),)

    def read(
        self, prompt: str | list[int], sources: list[Any], encode: Callable[[str, bool], list[int]], special: bool,
        limit: int, embed: Callable[[Mapping[str, Array]], Array],
    ) -> tuple[list[int], tuple[Embedded, ...], Array | None]:  # fmt: skip
        """The tokens, the images and the offsets of the positions. No image is decoded until all have a good size."""
        settings = self.require(len(sources))
        with ExitStack() as until:
            opened = [image_parts.open_image(source, self.max_pixels, until) for source in sources]

            def decoded(image: Any, source: Any) -> Any:
                """transformers drops the transparency of what it opens itself."""
                found = image_parts.in_rgb(image, settings.on_white and image is source)
                if image is not source:
                    image.close()
                return found

            images = map(decoded, opened, sources)
            tokens, blocks, offsets = image_prompts.expand(settings, prompt, images, encode, special, limit)

        def rows(piece: Piece) -> Array:
            return embed({PIXELS: settings.cells(piece)})

        return tokens, tuple(self._embedded(tokens, x, partial(x.embeddings, rows)) for x in blocks), offsets

    def _embedded(self, tokens: list[int], block: Block, compute: Callable[[], Array]) -> Embedded:
        assert self.settings is not None and self.artifact.manifest.generation is not None
        start, count, ahead = block.start, len(block.is_text), self.settings.bidirectional
        window = min(
            (group.window for group in self.artifact.manifest.generation.groups if group.window), default=count
        )
        if ahead == "prompt" and count > window:
            raise InputError(f"The prompt has {count} tokens, which must all lie in the model's window of {window}.")
        parts = [part for piece in block.pieces for part in (repr(piece.pixels.shape).encode(), piece.pixels.tobytes())]
        digest = digest_of(np.array(tokens[start : start + count]).tobytes(), *parts)
        return Embedded(digest, compute, start, count, ahead != "none", block.is_text)


def _numbers(option: str, given: Any, known: tuple[str, ...], least: int) -> dict[str, Any]:
    if not isinstance(given := {} if given is None else given, Mapping):
        raise InputError(f"{option} must be a dict, not {given!r:.60}.")
    if unknown := [name for name in given if name not in known]:
        raise InputError(
            f"{option} has no {unknown[0]!r:.60}. For this model it takes {', '.join(known) or 'nothing'}."
        )
    return {
        name: checked(f"{option}[{name!r}]", n, Annotated[int, whole(least)], InputError) for name, n in given.items()
    }
