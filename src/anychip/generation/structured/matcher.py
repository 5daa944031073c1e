"""One answer's place in its grammar, and the masks that follow from it."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from anychip.core.dtypes import Array
from anychip.core.paging import mask_words
from anychip.errors import InputError
from anychip.generation.structured.json_schemas import AMBIGUOUS

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_REASONS = {  # in place of llguidance's words
    "NoExtensionBias": "the model has no token for what must come next",
    "coerce_one_of": AMBIGUOUS,
}


class Matcher:
    """The state of one answer, for a vocabulary of `size` tokens. Its first tokens may be `free` of the grammar.

    One of the `stops` ends the answer only where the grammar may end. Elsewhere it is a token like any other.
    """

    def __init__(self, state: "LLMatcher", executor: "LLExecutor", size: int, stops: frozenset[int], free: int = 0):
        self._state, self._executor, self._size, self._stops, self._free = state, executor, size, stops, free
        self.stopped = False  # by a stop token
        self.complete = False  # the grammar allows nothing more

    def copy(self) -> "Matcher":
        other = copy.copy(self)
        other._state = self._state.deep_copy()
        return other

    def advance(self, token: int) -> None:
        """Take a token that its mask allowed. Raises `InputError` if the grammar has failed."""
        state = self._state
        if self._free:
            self._free -= 1
        elif state.is_accepting() and (token in self._stops or not (self._stops or state.validate_tokens([token]))):
            self.stopped = True
        else:
            state.consume_token(token)
            require_working(state)
            self.complete = state.is_stopped()

    def mask(self) -> Array:
        """The mask of its next token. Raises `InputError` if the grammar has failed."""
        mask: Array = masks_of([(self, ())])[0]
        require_working(self._state)
        return mask

    def _allow_stops(self, mask: Array) -> None:
        for token in self._stops if self._state.is_accepting() else ():
            mask.view(np.uint8)[token // 8] |= 1 << token % 8


def masks_of(answers: Sequence[tuple[Matcher, Sequence[int]]]) -> Array:
    """For each answer, the mask of its next token, and then one after each of its drafts.

    A grammar that fails here says so at its next `advance`. Masks after a draft that is not allowed may be anything.
    """
    size, executor = answers[0][0]._size, answers[0][0]._executor
    *rows, count = accumulate((1 + len(drafts) for _, drafts in answers), initial=0)
    masks = np.full((count, mask_words(size + 1)), -1, np.int32)  # llguidance's end token is past the others
    if bound := [(matcher._state, row) for (matcher, _), row in zip(answers, rows, strict=True) if not matcher._free]:
        executor.unsafe_compute_mask_ptr(bound, masks.ctypes.data, masks[0].nbytes, count)
    for (matcher, drafts), row in zip(answers, rows, strict=True):
        matcher._allow_stops(masks[row])
        if drafts and (allowed := matcher._state.validate_tokens(list(drafts))):
            ahead = matcher.copy()  # not every grammar can be rolled back
            for draft, mask in zip(drafts[:allowed], masks[row + 1 :], strict=False):
                ahead._state.consume_token(draft)
                mask[:] = np.frombuffer(ahead._state.compute_bitmask(), np.int32)
                ahead._allow_stops(mask)
    return masks[:, : mask_words(size)]


def require_working(state: "LLMatcher") -> None:
    if not state.is_error():
        return
    reason = " ".join(state.get_error().partition("<backtrace>")[0].split())
    reason = next((own for sign, own in _REASONS.items() if sign in reason), reason)
    raise InputError(f"The structured output cannot be enforced: {reason[:400].rstrip('.')}.")
