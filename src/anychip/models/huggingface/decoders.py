"""Call a language model's own `forward` as its decoder alone, with our functions behind its attention interface."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from anychip.models.huggingface import recurrent_layers
from anychip.models.huggingface.numbering import Renumbering

_handler = ContextVar[Any]("handler")


class Handler(recurrent_layers.States, Protocol):
    """What stands behind a decoder's layers."""

    calls: int  # of layers, so far

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor: ...


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any) -> Any:
    return _handler.get().attend(module, q, k, v, attention_mask, options), None


def use_attention(model: Any, name: str, mask: Callable[..., Tensor] | None = None) -> None:
    """Send a private copy's attention to the handler of each `logits` call. Without a `mask`, layers get none."""
    transformers.AttentionInterface.register(name, _attention)
    if mask:
        transformers.AttentionMaskInterface.register(name, mask)
    for part in model.modules():
        if isinstance(getattr(part, "config", None), transformers.PreTrainedConfig):
            part.config._attn_implementation = name


def tabulate_biases(model: Any) -> None:
    """Make a private copy's relative position biases tables by distance: [1, heads, distances, 1]."""
    for part in model.modules():
        if hasattr(part, "compute_bias") and hasattr(part, "relative_attention_max_distance"):
            kind: Any = type(part)

            def table(self: Any, *_: Any, kind: Any = kind, **__: Any) -> Any:
                return kind.compute_bias(self, self.relative_attention_max_distance + 1, 1)

            part.__class__ = type(kind.__name__, (kind,), {"compute_bias": table, "__module__": kind.__module__})


def logits(
    kind: Any, model: Any, handler: Handler, ids: Tensor, positions: Tensor, renumbers: bool,
    encoded: Tensor | None, rows: Tensor, **more: Any,
) -> Tensor:  # fmt: skip
    """The logits of those among one row of tokens that `rows` names. `encoded` is an encoder's result."""
    accepted = inspect.signature(kind.forward).parameters
    given: dict[str, Any] = {"use_cache": False, "return_dict": True}
    if encoded is not None:
        states: Any = encoded[None]
        given |= {"decoder_input_ids": ids[None], "encoder_outputs": BaseModelOutput(last_hidden_state=states)}
    else:
        given |= {"input_ids": ids[None], **({"position_ids": positions[None]} if "position_ids" in accepted else {})}
    selected = False

    def select(_: Any, args: tuple[Tensor, ...]) -> Any:
        nonlocal selected
        selected = True
        return args[0].index_select(-2, rows), *args[1:]

    with ExitStack() as stack:
        stack.callback(_handler.reset, _handler.set(handler))
        stack.enter_context(recurrent_layers.using(handler))
        if renumbers:
            stack.enter_context(Renumbering(positions.view(ids.shape), lambda: not handler.calls))
        if "logits_to_keep" in accepted:
            given["logits_to_keep"], selected = rows, True
        elif isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
            stack.enter_context(head.register_forward_pre_hook(select))
        found: Tensor = kind.forward(model, **given | more).logits[0]
    return found if selected else found.index_select(0, rows)
