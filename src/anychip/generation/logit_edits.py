"""A request's penalties, bias and rules, as the `edits` of its rows. They are kept up to date token by token."""

from collections.abc import Sequence

import numpy as np

from anychip.core import paging, sampling
from anychip.core.dtypes import Array
from anychip.generation.logits_processors import CERTAIN
from anychip.generation.sampling_params import SamplingParams

_NEUTRAL = paging.logit_edits([0], 1, 0)[0]


class _Table:
    """Edits, by their token."""

    def __init__(self, edits: Array, places: dict[int, int]):
        self._edits, self._places = edits, places

    @property
    def edits(self) -> Array:
        return self._edits[: len(self._places)]

    def copy(self) -> "_Table":
        return _Table(self._edits.copy(), self._places.copy())

    def __getitem__(self, token: int) -> Array:
        """A token's edit, to be changed in place. A new one changes nothing."""
        if (place := self._places.get(token)) is None:
            place = self._places[token] = len(self._places)
            if place == len(self._edits):
                self._edits = np.concatenate([self._edits, np.empty((place // 2 + 32, 3), np.int32)])
            self._edits[place] = _NEUTRAL
            self._edits[place, 0] = token
        return self._edits[place, :]


class LogitEdits:
    """The edits of one sequence.

    The repetition penalty counts the prompt, as in transformers. The other two do not, as in OpenAI's API.
    """

    def __init__(self, options: SamplingParams, prompt: Sequence[int]):
        self._options, self._prompt, self._counted = options, len(prompt), len(prompt)
        seen = list(dict.fromkeys(prompt)) if options.repetition_penalty != 1 else []
        places = dict(zip(seen, range(len(seen)), strict=True))
        self._table = _Table(paging.logit_edits(seen, options.repetition_penalty, 0), places)
        for token, bias in (options.logit_bias or {}).items():
            self._table[token].view(np.float32)[2] = bias
        self._penalties = options.penalties
        self._ruled: tuple[dict[int, float], Array] | None = None  # the last rules' addends, and the edits with them

    def after(self, tokens: list[int], number: int, drafts: Sequence[int] = ()) -> Array | None:
        """The edits for the token that is generated after `number` others.

        `tokens` have only grown since the last call, and may lack the latest. `drafts` follow them, and may be undone.
        """
        table = self._table
        if self._penalties:
            for token in tokens[self._counted :]:
                sampling.counted(table[token], *self._penalties)
            self._counted, self._ruled, table = len(tokens), None, table.copy() if drafts else table
            for token in drafts:
                sampling.counted(table[token], *self._penalties)
        if not (addends := self._by_rules([*tokens, *drafts] if drafts else tokens, number)):
            return table.edits if len(table.edits) else None
        if self._ruled is None or self._ruled[0] != addends:
            self._ruled = addends, _added(table.edits, addends)
        return self._ruled[1]

    def _by_rules(self, tokens: list[int], number: int) -> dict[int, float]:
        options = self._options
        addends = dict.fromkeys(options.stop_token_ids if number < options.min_tokens else (), -CERTAIN)
        if options.rules:
            options.rules.apply(addends, tokens, self._prompt, number, number + 1 == options.max_tokens)
        return addends


def _added(edits: Array, addends: dict[int, float]) -> Array:
    more = paging.logit_edits(list(addends), 1, list(addends.values()))
    _, own, theirs = np.intersect1d(edits[:, 0], more[:, 0], assume_unique=True, return_indices=True)
    joined = np.concatenate([edits, np.delete(more, theirs, 0)])
    joined.view(np.float32)[own, 2] += more.view(np.float32)[theirs, 2]
    return joined
