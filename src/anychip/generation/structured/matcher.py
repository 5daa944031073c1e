"""One answer's place in its grammar, and the masks that follow from it."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from anychip.core.dtypes import Array
from anychip.core.paging import mask_words
from anychip.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_REASONS = {  # in place of llguidance's words
    "NoExtensionBias": "the model has no token for what must come next",
    "coerce_one_of": "a value could match several branches of a oneOf. Use anyOf",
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


def masks_of(answers: Sequence[tuple[Matcher, Sequence[int]]]) -> Array:
    """For each answer, the mask of its next token, and then one after each of its drafts.

    A grammar that fails here says so at its next `advance`. Masks after a draft that is not allowed may be anything.
    """
    first, rows, count = answers[0][0], list[tuple[Matcher, int]](), 0
    for matcher, drafts in answers:
        rows.append((matcher, count))
        for number, draft in enumerate(drafts[: matcher._state.validate_tokens(list(drafts)) if drafts else 0], 1):
            matcher = matcher.copy()
            matcher._state.consume_token(draft)
            rows.append((matcher, count + number))
        count += 1 + len(drafts)
    masks = np.full((count, mask_words(first._size + 1)), -1, np.int32)  # llguidance's end token is past the others
    if bound := [(matcher._state, row) for matcher, row in rows if not matcher._free]:
        first._executor.unsafe_compute_mask_ptr(bound, masks.ctypes.data, masks[0].nbytes, count)
    octets = masks.view(np.uint8)
    for matcher, row in rows:
        for token in matcher._stops if matcher._state.is_accepting() else ():
            octets[row, token // 8] |= 1 << token % 8
    return masks[:, : mask_words(first._size)]


def require_working(state: "LLMatcher") -> None:
    if not state.is_error():
        return
    reason = " ".join(state.get_error().partition("\n<state>")[0].split())
    reason = next((own for sign, own in _REASONS.items() if sign in reason), reason)
    raise InputError(f"The structured output cannot be enforced: {reason[:400].rstrip('.')}.")
