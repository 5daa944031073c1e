"""The rules for Whisper's timestamp tokens, which follow all others in its vocabulary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anychip.core import paging, sampling
from anychip.core.dtypes import Array
from anychip.errors import InputError


@dataclass(frozen=True)
class TimestampRules:
    """Text comes in segments, each between two timestamps, and time never goes back."""

    first: int  # the token for 0 seconds. The one before it asks for no timestamps
    end_of_text: int  # the text's own tokens are below it
    max_initial: int | None  # the latest timestamp that may come first, counted from `first`

    @staticmethod
    def of(settings: Mapping[str, Any], end_tokens: Sequence[int]) -> "TimestampRules":
        if "no_timestamps_token_id" not in settings or not end_tokens:
            raise InputError("The model's generation config names no timestamp tokens, so it gives no timestamps.")
        first = settings["no_timestamps_token_id"] + 1
        return TimestampRules(first, end_tokens[0], settings.get("max_initial_timestamp_index"))

    def mask(self, logits: Array, edits: Array | None, generated: Sequence[int]) -> Array:
        """The tokens that may follow, as the mask of a row that has these logits and edits."""
        settings, edits, penalties, latest, *_ = sampling.operands(
            paging.make_batch([], [paging.SamplingRow(edits=edits)])
        )
        scores = sampling.final_scores(logits, settings[0], edits, penalties[0], latest[0])
        flags = np.pad(self.allowed(scores, generated), (0, 32 * paging.mask_words(len(scores)) - len(scores)))
        return np.packbits(flags, bitorder="little").view(np.int32)

    def allowed(self, scores: Array, generated: Sequence[int]) -> Array:
        """Which tokens may follow. `scores` have had all other edits."""
        first, allowed = self.first, np.ones(len(scores), bool)
        allowed[first - 1] = False
        times = [token for token in generated if token >= first]
        if not generated:
            allowed[:first] = False
            if self.max_initial is not None:
                allowed[first + self.max_initial + 1 :] = False
        elif generated[-1] < first:  # within a segment, which must not be empty of time
            allowed[first : max(times, default=0) + 1] = False
        elif len(generated) == 1 or generated[-2] >= first:  # a segment has begun
            allowed[first:] = False
        else:  # one has ended, so the next begins, or the answer ends
            allowed[: self.end_of_text] = allowed[first : times[-1]] = False
        # Its belief that the segment ends is spread over many timestamps, so those count together.
        text, stamps = scores[:first][allowed[:first]], scores[first:][allowed[first:]]
        if stamps.size and np.logaddexp.reduce(stamps) > text.max(initial=-np.inf):
            allowed[:first] = False
        return allowed
