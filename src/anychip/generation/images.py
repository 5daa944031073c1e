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
from anychip.core.records import replace
from anychip.errors import InputError
from anychip.generation.sequence import Embedded, digest_of
from anychip.preprocessing import image_parts, image_prompts
from anychip.preprocessing.image_prompts import Block
from anychip.preprocessing.vision import PIXELS, VisionSettings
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

    def refuse_placeholders(self, tokens: list[int], id_of: Callable[[str], int | None]) -> None:
        """For a prompt without images."""
        if settings := self.settings:
            found = sum(map(tokens.count, {settings.token_id, id_of(settings.placeholder)} - {None}))  # type: ignore[arg-type]
            image_prompts.require_placeholders(settings, found, 0)

    def read(
        self, prompt: str | list[int], sources: list[Any], encode: Callable[[str, bool], list[int]], special: bool,
        limit: int, embed: Callable[[Mapping[str, Array]], Array],
    ) -> tuple[list[int], tuple[Embedded, ...], Array | None]:  # fmt: skip
        """The tokens, the images and the offsets of the positions. No image is decoded until all have a good size."""
        settings, generation = self.require(len(sources)), self.artifact.manifest.generation
        assert generation is not None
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
        windows = [group.window for group in generation.groups if group.window]
        if settings.bidirectional == "prompt" and len(tokens) > min(windows, default=len(tokens)):
            raise InputError(f"The prompt has {len(tokens)} tokens, and with images it may have {min(windows)}.")

        def embedded(block: Block) -> Embedded:
            start, count, sees_ahead = block.start, len(block.is_text), settings.bidirectional != "none"
            parts = [part for piece in block.pieces for part in (b"%r" % (piece.pixels.shape,), piece.pixels.tobytes())]
            digest = digest_of(np.array(tokens[start : start + count]).tobytes(), *parts)
            compute = partial(block.embeddings, lambda piece: embed({PIXELS: settings.cells(piece)}))
            return Embedded(digest, compute, start, count, sees_ahead, block.is_text)

        return tokens, tuple(map(embedded, blocks)), offsets


def _numbers(option: str, given: Any, known: tuple[str, ...], least: int) -> dict[str, int]:
    if not isinstance(given := {} if given is None else given, Mapping):
        raise InputError(f"{option} must be a dict, not {given!r:.60}.")
    if unknown := [name for name in given if name not in known]:
        raise InputError(
            f"{option} has no {unknown[0]!r:.60}. For this model it takes {', '.join(known) or 'nothing'}."
        )
    return {
        name: checked(f"{option}[{name!r}]", n, Annotated[int, whole(least)], InputError) for name, n in given.items()
    }
