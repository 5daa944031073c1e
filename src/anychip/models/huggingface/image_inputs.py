"""How images enter a language model: as embeddings of tokens, as positions, and as a mask that lets them see ahead."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anychip.core import paging
from anychip.frontend.module.copying import on_cpu, private_copy


class ImageInputs(NamedTuple):
    """What a step takes for images."""

    width: int  # of a row of embeddings
    multi_axis: bool
    bidirectional: frozenset[str]  # the kinds of layer in which an image's tokens see ahead: "full" and "sliding"
    whole_prompt: bool  # whether all of a prompt's tokens do

    @property
    def names(self) -> list[str]:
        return ["sources", *["rope_offsets"] * self.multi_axis, *["ends"] * bool(self.bidirectional)]


class _ReachedError(Exception):
    """The call has come as far as the text model, whose arguments this holds."""


def seen_ahead(model: Any, inputs: Mapping[str, Tensor], token_id: int) -> tuple[frozenset[str], bool]:
    """The kinds of layer in which an image's tokens see later ones, and whether they see the text after them too."""

    def stop(_: Any, __: Any, kwargs: dict[str, Any]) -> None:
        raise _ReachedError(kwargs.get("attention_mask"))

    twin: Any = private_copy(model, lambda _, tensor: on_cpu(tensor))
    ids, masks = inputs["input_ids"], None
    twin.get_decoder().register_forward_pre_hook(stop, with_kwargs=True)
    try:
        with torch.no_grad():
            twin(**{name: x for name, x in inputs.items() if x.shape == ids.shape and name != "labels"})
    except _ReachedError as reached:
        (masks,) = reached.args
    first = int((ids[0] == token_id).int().argmax())

    def sees(mask: Tensor | None, key: int) -> bool:
        if mask is None or mask.ndim != 4:
            return False
        return bool(mask[0, 0, first, key] if mask.dtype == torch.bool else mask[0, 0, first, key] == 0)

    by_kind = {
        kind: masks.get(f"{kind}_attention") if isinstance(masks, Mapping) else masks for kind in ("full", "sliding")
    }
    kinds = frozenset(kind for kind, mask in by_kind.items() if sees(mask, first + 1))
    return kinds, any(sees(mask, -1) for mask in by_kind.values())


@contextmanager
def entering(model: Any, given: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Put a step's embeddings into a call of the model. It gives more arguments for that call."""
    if "sources" not in given:
        yield {}
        return
    text, sources = model.get_decoder(), given["sources"].long()
    rows, is_image = given[paging.EMBEDDINGS].index_select(0, sources)[None], (sources > 0)[None, :, None]

    def put(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        tokens = kwargs["inputs_embeds"]
        first, *later = rows.to(tokens.dtype).split(tokens.shape[-1], -1)
        more = {"deepstack_visual_embeds": later} if later else {}
        return args, kwargs | more | {"inputs_embeds": torch.where(is_image, first, tokens)}

    with ExitStack() as stack:
        stack.enter_context(text.register_forward_pre_hook(put, with_kwargs=True))
        # Its own selects the image's rows, whose number would have to be read on the host.
        vars(text)["_deepstack_process"] = lambda states, _, added: torch.where(is_image, states + added, states)
        stack.callback(vars(text).pop, "_deepstack_process")
        offsets = given.get("rope_offsets")
        yield {} if offsets is None else {"position_ids": (given["positions"] + offsets.T).long()[:, None]}
