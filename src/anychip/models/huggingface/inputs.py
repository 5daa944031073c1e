"""Example inputs for a transformers model, from its config and the names of a method's parameters, `accepted`."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from anychip.errors import CompileError
from anychip.frontend.subject import Axis

_BATCH, _LENGTH = 2, 19
_TOKENS, _DECODER = ("batch", "sequence"), ("batch", "decoder_sequence")
_AXES = {
    **dict.fromkeys(("input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds"), _TOKENS),
    **dict.fromkeys(("decoder_input_ids", "decoder_attention_mask"), _DECODER),
    "input_values": _TOKENS,
    "input_features": ("batch",),
    "pixel_values": ("batch",),
    "pixel_mask": ("batch",),
}
# An optional input: the input whose shape it has, and the value that means the same as leaving it out.
_OPTIONAL = {
    "attention_mask": ("input_ids", 1),
    "token_type_ids": ("input_ids", 0),
    "decoder_attention_mask": ("decoder_input_ids", 1),
}


def is_vision_language(model: Any) -> bool:
    """Whether it is a language model whose prompts may have images. It also works without them."""
    config = model.config
    has_images = getattr(config, "vision_config", None) is not None and hasattr(config, "image_token_id")
    pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    return has_images and not config.is_encoder_decoder and pixels is not None and pixels.default is None


def invent(model: Any, accepted: Collection[str]) -> dict[str, Tensor]:
    random = torch.Generator().manual_seed(0)
    config = model.config
    text, vision = getattr(config, "text_config", config), getattr(config, "vision_config", config)
    vision = config.encoder if config.model_type == "vision-encoder-decoder" else vision
    example = {}

    def tokens(length: int) -> Tensor:
        if (positions := getattr(text, "max_position_embeddings", None) or 0) > 2:  # no limit may be written as -1
            length = min(length, positions - 2)
        return torch.randint(text.vocab_size, (_BATCH, length), generator=random)

    def reals(*shape: int) -> Tensor:
        return torch.randn(_BATCH, *shape, generator=random).to(model.dtype)

    if "input_ids" in accepted and hasattr(text, "vocab_size"):
        example["input_ids"] = tokens(_LENGTH)
    if "pixel_values" in accepted and not (example and is_vision_language(model)):
        size = getattr(vision, "image_size", None) or 224
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        image = getattr(vision, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)
        image = getattr(config, "pretrained_cfg", {}).get("input_size", image)  # timm's
        example["pixel_values"] = reals(*frames, *image)
    if "input_features" in accepted and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        example["input_features"] = reals(config.num_mel_bins, 2 * config.max_source_positions)
    if "input_values" in accepted and hasattr(config, "conv_stride"):
        example["input_values"] = reals(4000)
    elif "input_values" in accepted and hasattr(config, "num_mel_bins"):
        example["input_values"] = reals(config.max_length, config.num_mel_bins)
    if not example:
        raise CompileError(
            f"Cannot tell which inputs {type(model).__name__} needs. Pass example inputs to anychip.compile,"
            " or give a file.py:function that returns the module and its inputs."
        )
    if config.is_encoder_decoder and hasattr(model, "classification_head") and "input_ids" in example:
        # It makes its decoder's input itself, and reads the state at an end token, of which each row needs as many.
        ids, end = example["input_ids"], config.eos_token_id
        ids[ids == end] = (end + 1) % text.vocab_size
        ids[:, [0, 4]] = end
    elif "decoder_input_ids" in accepted and config.is_encoder_decoder:
        text = getattr(config, "decoder", text)
        example["decoder_input_ids"] = tokens(7)
    return example


def _optional(model: Any, accepted: Collection[str], example: Mapping[str, Any]) -> dict[str, tuple[str, int]]:
    found = {name: rule for name, rule in _OPTIONAL.items() if name in accepted and rule[0] in example}
    if not getattr(model.config, "type_vocab_size", 0):
        found.pop("token_type_ids", None)  # GPT-2 takes them too, but there zeros are not the same as none
    return found


def add_optional(model: Any, accepted: Collection[str], example: Mapping[str, Any]) -> dict[str, Any]:
    """Add the optional inputs to an example.

    The added inputs are not left at their defaults, so that the check sees whether they are honoured.
    """
    added = {}
    for name, (like, fill) in _optional(model, accepted, example).items():
        added[name] = torch.full(tuple(example[like].shape), fill)
        if fill or model.config.type_vocab_size > 1:
            added[name][-1, max(1, added[name].shape[-1] * 2 // 3) :] = 1 - fill
    return {**added, **example}


def fills(model: Any, accepted: Collection[str], example: Mapping[str, Any]) -> dict[str, int]:
    optional = _optional(model, accepted, example).items()
    return {name: fill for name, (like, fill) in optional if example[name].shape == example[like].shape}


def dynamic_axes(example: Mapping[str, Any]) -> dict[str, Any]:
    shapes = {}
    for name, value in example.items():
        names = _AXES.get(name, ())
        if name.startswith("pixel") and "input_ids" in example:
            names = ("images",)
        if name == "input_values" and getattr(value, "ndim", 0) > 2:  # a spectrogram, whose length is fixed
            names = ("batch",)
        if names and getattr(value, "ndim", 0) >= len(names):
            shapes[name] = {axis: Axis(axis_name) for axis, axis_name in enumerate(names)}
    return shapes


def with_fixed_images(example: Mapping[str, Any], shapes: dict[str, Any]) -> dict[str, Any]:
    """Only the length stays dynamic for one text or one image. Export would repeat it, and their tokens not fit."""
    counts = [len(example[name]) for name in ("input_ids", "pixel_values") if name in example]
    if len(counts) < 2 or min(counts) > 1:
        return shapes
    ids = example["input_ids"].shape
    return {name: {1: Axis("sequence")} for name, value in example.items() if getattr(value, "shape", None) == ids}


def extend_axes(example: Mapping[str, Any], shapes: Any) -> Any:
    """The user's `dynamic_shapes`, with each optional input following the input whose shape it has."""
    if not isinstance(shapes, Mapping):
        return shapes
    return with_followers(example, {name: _named(name, axes) for name, axes in shapes.items()})


def with_followers(example: Mapping[str, Any], by_input: Mapping[str, Any]) -> dict[str, Any]:
    followers = {name: by_input.get(like) for name, (like, _) in _OPTIONAL.items() if name in example}
    return {**followers, **by_input}


def _named(name: str, axes: Any) -> Any:
    """The axes with their usual names.

    Sizes that the model takes to be equal are only checked to be so if they share a name.
    """
    if not isinstance(axes, Mapping | tuple | list):
        return axes
    named = dict(axes) if isinstance(axes, Mapping) else dict(enumerate(axes))
    for axis, usual in enumerate(_AXES.get(name, ()) if not name.startswith("pixel") else ()):
        dim = named.get(axis)
        if isinstance(dim, Axis):
            named[axis] = Axis(dim.name or usual, dim.min_size, dim.max_size)
        elif isinstance(dim, type(torch.export.Dim.DYNAMIC)) and dim is not torch.export.Dim.STATIC:
            named[axis] = Axis(usual, dim.min, dim.max)
    return named
