"""A causal language model as one step of generation. Its own code runs, with our ops behind its attention interface."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from anychip.core import paging
from anychip.core.dtypes import torch_dtype
from anychip.core.program import Signature
from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.frontend.module.copying import private_copy
from anychip.frontend.subject import Axis, Subject
from anychip.models.huggingface import attention_layers
from anychip.ops.paged_attention import PAGED_ATTENTION
from anychip.ops.sample import SAMPLE
from anychip.ops.store_pages import STORE_PAGES

_NAME = "anychip_paged"
_EXAMPLE_SIZES = {"tokens": 11, "spans": 3, "rows": 5, "edits": 7, "entries": 13, "previous": 6}
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_store_pages, _paged_attention, _sample = STORE_PAGES.torch_op, PAGED_ATTENTION.torch_op, SAMPLE.torch_op


def refusal(subject: Subject) -> str | None:
    """Why `subject` cannot generate, as far as that shows without tracing it."""
    model: Any = subject.model
    config, kind = model.config, type(model).__name__
    if config.is_encoder_decoder:
        return "encoder-decoder models are not supported"
    causal = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()} & {base.__name__ for base in type(model).__mro__}
    if not causal and not kind.endswith("ForCausalLM"):
        return f"{kind} is not a causal language model"
    if subject.kwargs.keys() - {"input_ids", "attention_mask"} or "input_ids" not in subject.kwargs:
        return "it was compiled with inputs other than input_ids and attention_mask"
    if (mask := subject.kwargs.get("attention_mask")) is not None and (mask.ndim != 2 or not mask[:3, 0].any()):
        return "its example's attention_mask cannot check the steps. Compile it without example inputs"
    if not model.is_backend_compatible() or "position_ids" not in inspect.signature(model.forward).parameters:
        return f"{kind} does not use transformers' attention interface"
    if others := {*(getattr(config, "layer_types", None) or ())} - _LAYER_TYPES:
        return f"it has layers of the type {', '.join(sorted(others))}, whose state cannot be paged"
    return None


def max_model_len(subject: Subject) -> int | None:
    """The longest sequence, in tokens.

    Past its original length LongRoPE changes every position's angles, which a cache cannot follow.
    """
    config: Any = getattr(subject.model, "config", None)
    ropes = getattr(config, "rope_parameters", None) or {}
    ropes = [
        rope for rope in (ropes, *ropes.values()) if isinstance(rope, dict) and rope.get("rope_type") == "longrope"
    ]
    limits = [
        getattr(config, "max_position_embeddings", None),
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


def as_step(subject: Subject, dtype: str | None) -> Subject:
    """The model as a step on a paged KV cache.

    Its weights keep their names. Raises `CompileError` with the reason if its attention cannot be paged.
    """
    assert isinstance(subject.model, torch.nn.Module)
    model: Any = private_copy(subject.model)
    # transformers caps the scores only in its eager attention, and the two entry points must agree.
    capped, kind = model.config._attn_implementation == "eager", type(model)
    attention_layers.use_attention(model, _NAME)
    for part in model.modules():
        if hasattr(part, "rope_type"):  # `max_model_len` keeps sequences short enough for that to change nothing
            _fix_frequencies(part)
    layers = attention_layers.layers(model, max_model_len(subject))

    def forward(
        self: Any, tokens: Tensor, positions: Tensor, starts: Tensor, spans: Tensor, rows: Tensor, settings: Tensor,
        edits: Tensor, table: Tensor, previous: Tensor, caches: list[Tensor],
    ) -> dict[str, Any]:  # fmt: skip
        carried = previous.view(-1).index_select(0, (-1 - tokens).clamp(min=0).long() * paging.CHOICE)
        ids = torch.where(tokens < 0, carried, tokens)
        pages = _Pages(caches, layers, (positions, starts, table), spans, capped)
        logits = _logits(kind, self, ids.long(), positions.long(), rows.long(), pages)
        choices = _sample(logits, settings, edits)
        return {paging.LOGITS: logits, paging.CHOICES: choices, paging.CACHES: pages.updated}

    model.__class__ = type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})
    example: dict[str, Any] = {
        name: torch.zeros(_EXAMPLE_SIZES[first], *others, dtype=torch.int32)
        for name, (first, others) in paging.INPUTS.items()
    }
    axes: dict[str, Any] = {name: {0: Axis(first)} for name, (first, _) in paging.INPUTS.items()}
    example[paging.CACHES] = [
        torch.zeros(9, 2, layer.heads, paging.PAGE, layer.head_size, dtype=torch_dtype(dtype) if dtype else layer.dtype)
        for layer in layers
    ]
    axes[paging.CACHES] = [{0: Axis("pages")} for _ in layers]
    return replace(
        subject,
        model=model,
        kwargs=example,
        dynamic_shapes=axes,
        fills={},
        implied={},
        donated=len(layers),
        trusted=True,
    )


def check_sizes(step: Signature) -> None:
    """Refuse a step whose token count is bounded.

    Export bounds a size that the model branches on. A step's size is not the length of any sequence.
    """
    (tokens,) = (symbol for symbol in step.symbols if symbol.name == "tokens")
    if tokens.min_size > 1 or tokens.max_size is not None:
        raise CompileError("what it computes depends on the length of its input")


def _logits(kind: Any, model: Any, ids: Tensor, positions: Tensor, rows: Tensor, pages: "_Pages") -> Tensor:
    given: dict[str, Any] = {"input_ids": ids[None], "position_ids": positions[None], _NAME: pages}
    given |= {"use_cache": False, "return_dict": True}
    selects = "logits_to_keep" in inspect.signature(kind.forward).parameters
    logits: Tensor = kind.forward(model, **given, **{"logits_to_keep": rows} if selects else {}).logits[0]
    return logits if selects else logits.index_select(0, rows)


@dataclass
class _Pages:
    caches: list[Tensor]
    layers: list[attention_layers.Layer]
    indices: tuple[Tensor, ...]
    spans: Tensor
    capped: bool
    updated: list[Tensor] = field(default_factory=list)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float) -> Tensor:
        cache, window = self.caches[len(self.updated)], self.layers[len(self.updated)].window
        self.updated.append(cache := _store_pages(k.to(cache.dtype), v.to(cache.dtype), cache, *self.indices))
        options = scale, window, softcap if self.capped else 0.0
        result: Tensor = _paged_attention(q.to(cache.dtype), cache, *self.indices, self.spans, *options)
        return result


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise CompileError("its attention is not plainly causal")
    scale = float(q.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"])
    return options[_NAME].attend(q, k, v, scale, float(options.get("softcap") or 0)), None


transformers.AttentionInterface.register(_NAME, _attention)
