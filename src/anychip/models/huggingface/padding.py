"""How to pad a text so that the model answers as it does without padding.

A decoder that classifies finds its last token by its config's padding id. A model with a table of positions must have
its padding on the right, and one that reads its last position on the left. So the model itself is asked.
"""

from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import torch

from anychip.core.records import replace
from anychip.errors import InputError
from anychip.frontend.module.copying import private_copy
from anychip.models.huggingface import is_transformers
from anychip.preprocessing.tokenizer import TextSettings, Tokenizer, Tokens

_PADS = 3


def neutral(model: Any, tokenizer: Tokenizer, names: set[str], classifies: bool) -> TextSettings:
    """The tokenizer's settings, with another side or id only if its own change the answer. `names` are the inputs."""
    settings, configured = tokenizer.settings, getattr(getattr(model, "config", None), "pad_token_id", None)
    ids = [token for token in (settings.pad_id, configured) if isinstance(token, int) and token >= 0]
    tokens, plain = _sample(tokenizer), None
    if tokens and is_transformers(model) and not any(weight.is_meta for weight in model.parameters()):
        model = private_copy(model)
        plain = _answer(model, settings, tokens, 0, names)
    if not plain:  # on the right, padding leaves the state of each token alone, whatever its id
        if classifies:
            return replace(settings, pad_id=ids[-1] if ids else None, padding_matters=settings.padding_side == "left")
        return replace(settings, padding_side="right", pad_id=ids[0] if ids else 0)
    for pad, side in product(dict.fromkeys([*ids, 0]), dict.fromkeys((settings.padding_side, "right", "left"))):
        trial = replace(settings, pad_id=pad, padding_side=side, mask_padding=True)
        if _agree(_answer(model, trial, tokens, _PADS, names), plain):
            return trial
    return replace(settings, padding_matters=True)


def _sample(tokenizer: Tokenizer) -> Tokens:
    try:
        return tokenizer.tokens("a b")
    except InputError:  # a vocabulary of whole words, which lacks these
        return Tokens.of_ids([tokenizer.backend.get_vocab_size() // 2] * 2)


def _answer(model: Any, settings: TextSettings, tokens: Tokens, pads: int, names: set[str]) -> dict[str, torch.Tensor]:
    """Its outputs, of those for each token only the text's. Empty if the model does not run on a text alone."""
    rows, places = tokens.padded(len(tokens) + pads, settings)
    with suppress(Exception), torch.no_grad():
        outputs = model(**{name: torch.tensor([rows[name]], device=model.device) for name in rows.keys() & names})
        by_token = ("start_logits", "end_logits")
        return {
            name: value[:, places] if value.ndim > 2 or name in by_token else value
            for name, value in outputs.items()
            if isinstance(value, torch.Tensor) and value.is_floating_point()
        }
    return {}


def _agree(padded: Mapping[str, torch.Tensor], plain: Mapping[str, torch.Tensor]) -> bool:
    for name, wanted in plain.items():
        if name not in padded or padded[name].shape != wanted.shape:
            return False
        tolerance = 1e-4 if wanted.element_size() > 2 else 4e-2
        if not (padded[name].float() - wanted.float()).norm() <= tolerance * wanted.float().norm():
            return False
    return True
