"""A vision-language model's processor, its settings as a file keeps them, and whether those do as it does."""

import inspect
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers.models.auto import processing_auto

from anychip.core.records import replace
from anychip.errors import InputError
from anychip.frontend.subject import Subject
from anychip.models.huggingface import metadata, preprocessing, repository
from anychip.models.huggingface.preprocessing import UnsupportedError
from anychip.models.huggingface.sentence_transformers import SentenceTransformerConfig
from anychip.preprocessing import image_parts, image_prompts
from anychip.preprocessing.chat import Templates
from anychip.preprocessing.image_prompts import ImagePrompt
from anychip.preprocessing.tokenizer import Tokenizer
from anychip.preprocessing.vision import VisionSettings
from anychip.support import codec

_LEVELS = 2.5  # of 255. Pillow and torchvision round a resized pixel differently
_SIZES = ((301, 67), (120, 201), (517, 333), (23, 31), (2300, 290), (96, 96), (700, 1111))
_LARGE = ((3024, 4032), (9001, 7001))


def load(subject: Subject) -> Any:
    """transformers' processor, or `None` if the model came without one.

    Its parts for video and audio are left out, since they need packages that images do not.
    """
    home = repository.of(subject.model)
    if home is None or not home.processor_folder():
        return None
    if (tokenizer := preprocessing.auto_tokenizer(subject, SentenceTransformerConfig())) is None:
        return None
    home.file("chat_template.json")
    model: Any = subject.model
    named = [(home.json(f"{name}_config.json") or {}).get("processor_class") for name in ("processor", "preprocessor")]
    kind: Any = next((processing_auto.processor_class_from_name(name) for name in named if name), None)
    kind = kind or processing_auto.PROCESSOR_MAPPING[type(model.config)]
    settings, _ = kind.get_processor_dict(str(home.folder))
    given = {name: value for name, value in settings.items() if name in inspect.signature(kind).parameters}
    given |= dict.fromkeys(kind.get_attributes())
    given |= {"tokenizer": tokenizer, "image_processor": preprocessing.image_processor(subject, backend="pil")}
    processor = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})(**given)
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    return processor


def photos() -> list[Any]:
    """Probe images, the cheapest first."""
    random = np.random.default_rng(0)
    noise = (Image.fromarray(random.integers(256, size=(13, 19, 3), dtype=np.uint8)) for _ in _SIZES)
    return [each.resize(size, Image.Resampling.BICUBIC) for each, size in zip(noise, _SIZES, strict=True)]


def probe_text(placeholder: str, images: int) -> str:
    return "Look:\n" + f"{placeholder}\nand " * images + "what is it?"


def inputs(processor: Any, images: Sequence[Any], **options: Any) -> dict[str, Any]:
    """transformers' inputs for the probe text with these images."""
    text = probe_text(processor.image_token, len(images))
    return dict(processor(images=[list(images)], text=[text], **options or {"return_tensors": "pt"}))


def settings_of(processor: Any, config: Any) -> VisionSettings:
    """The usual settings. Whether the processor does no more than that is for `difference` to find."""
    own, token_id = processor.image_processor, config.image_token_id
    token = processor.tokenizer.convert_ids_to_tokens(token_id)
    found = inputs(processor, photos()[1:2], return_text_replacement_offsets=True)
    text = found["text_replacement_offsets"][0][0]["replacement"]
    runs = re.findall(f"(?:{re.escape(token)})+", text)
    before, *between, after = re.split(f"(?:{re.escape(token)})+", text)
    transform = metadata.image_steps(own, "RGB")
    clear = Image.new("RGBA", (2, 2))
    settings = VisionSettings(
        replace(transform, size=None, crop=None, longest_edge=None), "fixed", processor.image_token, token, token_id,
        on_white=bool(getattr(own, "do_convert_rgb", False) and np.asarray(own.convert_to_rgb(clear)).all()),
        before=before, after=after, row_break="".join(between[:1]),
    )  # fmt: skip
    size = {name: (getattr(own, "size", None) or {}).get(name) or 0 for name in ("shortest_edge", "longest_edge")}
    if "image_grid_thw" in found:
        bounds: dict[str, Any] = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
        settings = replace(settings, resizing="area", cell=own.patch_size * own.merge_size, **bounds)
    elif "image_position_ids" in found:
        cell = own.patch_size * own.pooling_kernel_size
        settings = replace(settings, resizing="budget", cell=cell, max_pixels=own.max_soft_tokens * cell**2)
    elif hasattr(processor, "image_break_token"):
        cell, edge = processor.patch_size * processor.spatial_merge_size, size["longest_edge"] or own.size["height"]
        settings = replace(settings, resizing="edge", cell=cell, longest_edge=edge)
    elif hasattr(own, "do_image_splitting") and hasattr(own, "max_image_size"):
        mark = processor.fake_image_token
        settings = replace(
            settings, resizing="tiles", cell=own.max_image_size["longest_edge"], tokens=runs[-1].count(token),
            longest_edge=size["longest_edge"] * bool(own.do_resize), row_break="\n",
            before=(between or [before])[-1].lstrip("\n"),
            tile_label=f"{mark}<row_{{row}}_col_{{column}}>" * bool(own.do_image_splitting),
        )  # fmt: skip
    elif hasattr(own, "crop_to_patches") and (tiles := len(found["pixel_values"])) > 1:
        bounds = {"min_tiles": own.min_patches, "max_tiles": own.max_patches}
        settings = replace(
            settings, resizing="crops", cell=own.size["height"], tokens=text.count(token) // tiles, **bounds
        )
    else:
        settings = replace(settings, transform=transform, tokens=runs[0].count(token))
    ids, start = list(found["input_ids"][0]), processor.tokenizer.bos_token_id
    if start is not None and ids[len(ids) - ids[::-1].index(token_id)] == start:
        settings = replace(settings, text_start=processor.tokenizer.bos_token)
    return codec.decode(VisionSettings, codec.encode(settings))


def expanded(settings: VisionSettings, tokenizer: Tokenizer, images: Sequence[Any]) -> ImagePrompt:
    """Our prompt for the probe text with these images."""
    decoded = [image_parts.in_rgb(image, settings.on_white) for image in images]
    text = probe_text(settings.placeholder, len(images))
    return image_prompts.expand(settings, text, decoded, tokenizer.encode, True, 1 << 30)


def require_parity(settings: VisionSettings, tokenizer: Tokenizer, processor: Any) -> None:
    """Raises `UnsupportedError` unless the file would give the processor's tokens and pixels."""
    kind = type(processor).__name__
    for images in _probes(settings):
        what = " and ".join(f"an image of {image.width}x{image.height}" for image in images)
        try:
            ours = expanded(settings, tokenizer, images)
        except InputError as error:
            raise UnsupportedError(f"its {kind} takes {what} in a way that is not supported") from error
        theirs = inputs(processor, images)
        if ours.tokens != theirs["input_ids"][0].tolist():
            raise UnsupportedError(f"its {kind} gives other tokens for {what} than a file can")
        if len(images) == 1 and not _same_pixels(settings, ours, theirs, processor.image_processor):
            raise UnsupportedError(f"its {kind} gives other pixels for {what} than a file can")
    if settings.resizing == "area":  # probes that pass `max_pixels` would be too large to process
        own = processor.image_processor
        for size in _LARGE:
            if own.get_number_of_image_patches(*size, {}) != math.prod(settings.grid(*size)) * own.merge_size**2:
                raise UnsupportedError(f"its {kind} gives other tokens for a large image than a file can")
    if sources := preprocessing.chat_templates(processor):
        _require_chat_parity(settings, tokenizer, processor, sources)


def _probes(settings: VisionSettings) -> Iterator[list[Any]]:
    images = photos()
    yield from ([image] for image in images)
    yield images[:2]
    if settings.on_white:
        images[0].putalpha(images[0].getchannel("R"))
        yield images[:1]


def _same_pixels(settings: VisionSettings, ours: ImagePrompt, theirs: dict[str, Any], own: Any) -> bool:
    pieces = [piece for block in ours.blocks for piece in block.pieces]
    found = np.stack([settings.transform.normalized(piece.pixels) for piece in pieces])
    wanted = theirs["pixel_values"].float().numpy()
    if settings.resizing == "area":  # by cell, then by patch, with each one's first frame
        found, size, side = settings.cells(pieces[0]), own.patch_size, own.merge_size
        found = found.reshape(-1, 3, side, size, side, size).transpose(0, 2, 4, 1, 3, 5)
        wanted = wanted.reshape(len(wanted), 3, -1, size**2)[:, :, 0]
    elif settings.resizing == "budget":  # by patch, with padding after them
        size = own.patch_size
        found = found.reshape(3, -1, size, found.shape[-1] // size, size).transpose(1, 3, 2, 4, 0)
        wanted = wanted.ravel()[: found.size]
    if found.size != wanted.size:
        return False
    levels = np.abs(found.ravel() - wanted.ravel()) / (settings.transform.scale / min(settings.transform.deviation))
    return bool(levels.max() <= _LEVELS and levels.mean() <= _LEVELS * 0.3)


def _require_chat_parity(settings: VisionSettings, tokenizer: Tokenizer, processor: Any, sources: Any) -> None:
    first, second = ({"type": "image", "image": image} for image in photos()[:2])
    ask, answer = ({"type": "text", "text": text} for text in ("What is it?", "A sky."))
    turns = {"user": [first, ask], "assistant": [answer]}
    messages = [{"role": role, "content": parts} for role, parts in (*turns.items(), ("user", [ask, second]))]
    try:
        apply: Any = transformers.ProcessorMixin.apply_chat_template
        wanted = apply(processor, messages, add_generation_prompt=True, tokenize=True, return_dict=True)["input_ids"][0]
    except Exception:  # the template is for text alone. A chat with images then has no placeholders, and is refused
        return
    marked, images = image_parts.take_images(messages, files=True)
    text = Templates(sources, preprocessing.special_tokens(processor.tokenizer)).render(marked, {})
    special = image_prompts.adds_special_tokens(text, processor.tokenizer.bos_token)
    if image_prompts.expand(settings, text, images, tokenizer.encode, special, 1 << 30).tokens != list(wanted):
        raise UnsupportedError("a chat with images has other tokens here than in transformers")
