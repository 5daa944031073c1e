"""A language model as one step of generation. Its own code runs, with our ops behind its attention interface."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers.models.auto import modeling_auto

from anychip.core import paging
from anychip.core.dtypes import torch_dtype
from anychip.core.paging import CacheGroup
from anychip.core.program import Signature
from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.frontend.module.copying import private_copy
from anychip.frontend.subject import Axis, Subject
from anychip.models.huggingface import attention_layers, decoders, image_inputs
from anychip.models.huggingface.image_inputs import ImageInputs
from anychip.models.huggingface.step_caches import StepCaches
from anychip.ops.sample import SAMPLE

_EXAMPLE_SIZES = {"tokens": 11, "spans": 3, "rows": 5, "edits": 7, "entries": 13, "previous": 6, "embeddings": 10}
_EXAMPLE_SIZES |= {paging.FP8: 2, paging.MASKS: 4}
_GENERATING = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
_sample = SAMPLE.torch_op


class Encoding(NamedTuple):
    """What an encoder gives."""

    width: int
    max_length: int  # 0 if it has no limit


def refusal(subject: Subject) -> str | None:
    """Why `subject` cannot generate, as far as that shows without tracing it."""
    model: Any = subject.model
    config, kind = model.config, type(model).__name__
    names = {name for each in _GENERATING for name in each.values() if isinstance(name, str)}
    is_causal = kind.endswith("ForCausalLM") or not names.isdisjoint(base.__name__ for base in type(model).__mro__)
    if not (model.can_generate() if config.is_encoder_decoder else is_causal):
        return f"{kind} is not a {'' if config.is_encoder_decoder else 'causal '}language model"
    needed = [model.main_input_name, "decoder_input_ids"] if config.is_encoder_decoder else ["input_ids"]
    masks = ["attention_mask", *["decoder_attention_mask"] * config.is_encoder_decoder]
    if not {*needed} <= subject.kwargs.keys() <= {*needed, *masks}:
        return f"it was compiled with inputs other than {', '.join(needed)} and {' and '.join(masks)}"
    if any(name in subject.kwargs and ((x := subject.kwargs[name]).ndim != 2 or not x[:3, 0].any()) for name in masks):
        return "its example's attention_mask cannot check the steps. Compile it without example inputs"
    if needed[1:] and needed[0] == "input_ids" and _has_one_length(subject):
        return "its encoder was compiled for prompts of one length. Compile it with a dynamic one"
    if not any(map(_uses_interface, model.modules())):
        return f"{kind} does not use transformers' attention interface"
    if others := {*(getattr(_decoder_config(model), "layer_types", None) or ())} - attention_layers.LAYER_TYPES:
        return f"it has layers of the type {', '.join(sorted(others))}, whose state cannot be paged"
    return None


def _has_one_length(subject: Subject) -> bool:
    shapes = subject.dynamic_shapes
    return isinstance(shapes, Mapping) and (shapes.get("input_ids") or {}).get(1) in (None, torch.export.Dim.STATIC)


def _uses_interface(module: Any) -> bool:
    forward = inspect.unwrap(type(module).forward)
    return "ALL_ATTENTION_FUNCTIONS" in getattr(getattr(forward, "__code__", None), "co_names", ())


def _decoder_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def max_model_len(subject: Subject) -> int | None:
    """The longest sequence, in tokens.

    Past its original length LongRoPE changes every position's angles, which a cache cannot follow.
    """
    config = _decoder_config(subject.model)
    ropes = getattr(config, "rope_parameters", None) or {}
    ropes = [
        rope for rope in (ropes, *ropes.values()) if isinstance(rope, dict) and rope.get("rope_type") == "longrope"
    ]
    limits = [
        *(getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions")),
        *(rope["original_max_position_embeddings"] for rope in ropes),
    ]
    return min(filter(None, limits), default=None)


def _fixed(rope_type: Any) -> Any:
    """One whose frequencies do not follow the length of the input."""
    if isinstance(rope_type, dict):
        return {layers: _fixed(each) for layers, each in rope_type.items()}
    return "default" if rope_type == "longrope" or "dynamic" in str(rope_type) else rope_type


def _fix_frequencies(rotary: Any) -> None:
    """LongRoPE's `forward` rewrites its buffer of frequencies, so a step reads the original ones instead."""
    is_long, rotary.rope_type = "longrope" in str(rotary.rope_type), _fixed(rotary.rope_type)
    for name in list(rotary._buffers) if is_long else ():
        if "original_inv_freq" in name and rotary._buffers.pop(used := name.replace("original_", ""), None) is not None:
            vars(rotary)[used] = rotary._buffers[name]


def as_step(
    subject: Subject, dtype: str | None, encoding: Encoding | None, images: ImageInputs | None = None
) -> tuple[Subject, tuple[CacheGroup, ...]]:
    """The model as a step on a paged KV cache, and the groups of that cache.

    Its weights keep their names. Raises `CompileError` with the reason if its attention cannot be paged.
    """
    assert isinstance(subject.model, torch.nn.Module)
    model: Any = private_copy(subject.model)
    # transformers caps the scores only in its eager attention, and the two entry points must agree.
    capped, kind = _decoder_config(model)._attn_implementation == "eager", type(model)
    decoders.use_attention(model, "anychip_paged")
    decoders.tabulate_biases(model)
    for part in model.modules():
        if images and images.whole_prompt and hasattr(part, "is_causal"):  # `ends` stands for that
            part.is_causal = True
        if hasattr(part, "rope_type"):  # `max_model_len` keeps sequences short enough for that to change nothing
            _fix_frequencies(part)
    survey = attention_layers.survey(model, max_model_len(subject), encoding.width if encoding else None)
    groups, floats = survey.groups(encoding.max_length if encoding else 0), torch_dtype(dtype) if dtype else None
    embeddings = (source.width, floats or model.dtype) if (source := encoding or images) else None
    example, axes = _inputs(groups, survey, floats, embeddings, images.names if images else [])

    def forward(self: Any, **given: Any) -> dict[str, Any]:
        tokens, previous = given["tokens"], given["previous"]
        carried = previous.view(-1).index_select(0, (-1 - tokens).clamp(min=0).long() * paging.CHOICE)
        ids, positions = torch.where(tokens < 0, carried, tokens).long(), given["positions"].long()
        caches = StepCaches(survey, groups, given, capped, images.bidirectional if images else ())
        encoded, rows = given[paging.EMBEDDINGS] if encoding else None, given["rows"].long()
        with image_inputs.entering(self, given) as more:
            logits = decoders.logits(kind, self, caches, ids, positions, survey.renumbers, encoded, rows, **more)
        latest, masks = ids.int().index_select(0, rows), (given[paging.MASKS], given[paging.MASK_NUMBERS])
        choices = _sample(logits, given["settings"], given["edits"], given["penalties"], latest, *masks)
        return {paging.LOGITS: logits, paging.CHOICES: choices, paging.CACHES: caches.updated}

    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in example]
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = inspect.Signature([own, *parameters])
    model.__class__ = type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})
    step = replace(subject, model=model, kwargs=example, dynamic_shapes=axes, fills={}, implied={})
    return replace(step, donated=len(survey.caches), trusted=True), groups


def _inputs(
    groups: tuple[CacheGroup, ...], survey: attention_layers.Survey, floats: torch.dtype | None,
    embeddings: tuple[int, torch.dtype] | None, more: list[str],
) -> tuple[dict[str, Any], dict[str, Any]]:  # fmt: skip
    """A step's example inputs, and their dynamic axes. `floats` is the type that was asked for."""
    kinds, names = {group.kind for group in groups}, [*paging.INPUTS, "penalties", paging.FP8, *more]
    names += [paging.MASK_NUMBERS, paging.MASKS]
    names += [paging.starts_of(n) for n, group in enumerate(groups) if n and group.kind != "recurrent"]
    names += ["runs", "saves"] * ("recurrent" in kinds)
    names += ["ends", "encoder_positions", "encoder_starts"] * ("cross" in kinds)
    example, axes = dict[str, Any](), dict[str, Any]()
    for name in names:
        first, others = paging.shape_of(name) or ("", ())
        example[name], axes[name] = torch.zeros(_EXAMPLE_SIZES[first], *others, dtype=torch.int32), {0: Axis(first)}
    if embeddings:
        example[paging.EMBEDDINGS] = torch.zeros(_EXAMPLE_SIZES[paging.EMBEDDINGS], embeddings[0], dtype=embeddings[1])
        axes[paging.EMBEDDINGS] = {0: Axis(paging.EMBEDDINGS)}
    pages = {n: f"pages{number or ''}" for number, group in enumerate(groups) for n in group.caches}
    example[paging.CACHES] = [
        torch.zeros(9, *x.shape, dtype=x.dtype if x.kind == "recurrent" else floats or x.dtype) for x in survey.caches
    ]
    axes[paging.CACHES] = [{0: Axis(pages[n])} for n in range(len(survey.caches))]
    return example, axes


def check_sizes(step: Signature, max_length: int | None) -> None:
    """Refuse a step whose token count is bounded, unless no sequence is that long either.

    Export bounds a size that the model branches on. A step's size is not the length of any sequence.
    """
    (tokens,) = (symbol for symbol in step.symbols if symbol.name == "tokens")
    if tokens.min_size > 1 or (tokens.max_size is not None and tokens.max_size < (max_length or math.inf)):
        raise CompileError("what it computes depends on the length of its input")
