"""Sampling in NumPy. It defines what the kernels give, and stands in where a target has none."""

from collections.abc import Callable

import numpy as np

from anychip.core import paging
from anychip.core.dtypes import Array
from anychip.core.paging import Batch

LogitsWarper = Callable[[Array], Array]  # from the scores that top-p leaves, the tokens that may still be drawn


def sample_step(
    logits: Array, batch: Batch, previous: Array | None = None, narrow: LogitsWarper | None = None
) -> Array:
    """The choices of a step. `previous` has those of the last one, if it refers to them."""
    return sample_tokens(logits, *operands(batch, previous), narrow=narrow)


def operands(batch: Batch, previous: Array | None = None) -> tuple[Array, ...]:
    """A step's settings, edits and penalties, the token of each row, and its masks with their numbers."""
    count, penalties = len(batch.settings), batch.extras.get("penalties")
    latest = batch.tokens[batch.rows] if len(batch.tokens) else np.zeros(count, np.int32)
    if previous is not None:
        latest[latest < 0] = previous[-1 - latest[latest < 0], 0]
    penalties = np.zeros((count, paging.PENALTIES), np.int32) if penalties is None else penalties
    masks = batch.extras.get(paging.MASKS, np.zeros(1, np.int32))
    numbers = batch.extras.get(paging.MASK_NUMBERS, np.zeros(count, np.int32))
    return batch.settings, batch.edits, penalties, latest, masks, numbers


def mask_at(masks: Array, number: int, vocabulary: int) -> Array | None:
    return masks.reshape(-1, paging.mask_words(vocabulary))[number - 1] if number else None


def allowed(mask: Array, vocabulary: int) -> Array:
    """A mask as a flag for each token."""
    return np.unpackbits(np.ascontiguousarray(mask).view(np.uint8), count=vocabulary, bitorder="little").view(bool)


def sample_tokens(
    logits: Array, settings: Array, edits: Array, penalties: Array, latest: Array, masks: Array, numbers: Array, *,
    narrow: LogitsWarper | None = None,
) -> Array:  # fmt: skip
    """Sample a token from each row, with its logprobs.

    Edits and the mask come first, then temperature, top-k, top-p and min-p. Logprobs are those of the unchanged logits.
    """
    choices = np.zeros((len(logits), paging.CHOICE), np.int32)
    rows = zip(logits.astype(np.float32), settings, penalties, latest, numbers, choices, strict=True)
    for row, setting, its_penalties, token, number, choice in rows:
        mask = mask_at(masks, number, len(row))
        with np.errstate(all="ignore"):
            count = setting[paging.TOP_LOGPROBS]
            likeliest = np.argsort(-row if count else row[:0], kind="stable")[:count]
            scores = final_scores(row, setting, edits, its_penalties, token, mask, narrow)
            tokens = np.array([np.argmax(scores), *likeliest])
            normaliser = row.max() + np.log(np.exp(row - row.max()).sum(dtype=np.float64))
        choice[: 2 * len(tokens) : 2] = tokens
        choice.view(np.float32)[1 : 2 * len(tokens) : 2] = row[tokens] - normaliser
    return choices


def counted(edit: Array, repetition: float, presence: float, frequency: float) -> None:
    """Change a token's edit, since the token has been generated once more. Kernels round in the same way."""
    numbers = edit.view(np.float32)
    numbers[2] -= np.float32(frequency) + np.float32(presence if numbers[1] > 0 else 0)
    numbers[1] = -repetition


def final_scores(
    row: Array, setting: Array, edits: Array, penalties: Array, latest: int, mask: Array | None = None,
    narrow: LogitsWarper | None = None,
) -> Array:  # fmt: skip
    """One row's scores with Gumbel noise, so that the greatest is a fair draw. Tokens that are ruled out get -inf."""
    scores, mine = row.astype(np.float32), edits[setting[paging.FIRST_EDIT] :][: setting[paging.EDITS]]
    min_p, *amounts = penalties.view(np.float32)
    if amounts[0]:
        mine = mine.copy() if latest in mine[:, 0] else np.concatenate([mine, paging.logit_edits([latest], 1, 0)])
        counted(mine[np.argmax(mine[:, 0] == latest)], *amounts)
    tokens, (_, divisors, addends) = mine[:, 0], paging.unmarked(mine).view(np.float32).T
    scores[tokens] = np.where(scores[tokens] < 0, scores[tokens] * divisors, scores[tokens] / divisors) + addends
    if mask is not None:
        scores[~allowed(mask, len(row))] = -np.inf
    temperature, top_p = setting.view(np.float32)[[paging.TEMPERATURE, paging.TOP_P]]
    if temperature == 0:
        return scores
    if top_k := setting[paging.TOP_K]:
        scores[scores < np.partition(scores, -top_k)[-top_k]] = -np.inf
    scaled = (scores.astype(np.float64) - scores.max()) / temperature
    if top_p < 1:
        falling = -np.sort(-scaled)
        mass = np.cumsum(np.exp(falling))
        scaled[scaled < falling[min(np.searchsorted(mass, top_p * mass[-1]), len(mass) - 1)]] = -np.inf
    if min_p:
        scaled[scaled < np.log(min_p)] = -np.inf
    if narrow:
        scaled[np.isin(np.arange(len(row)), narrow(scaled), invert=True)] = -np.inf
    noisy: Array = scaled - np.log(-np.log1p(-_uniform(len(row), setting[paging.KEY : paging.OTHER_KEY + 1])))
    return noisy


def _uniform(count: int, keys: Array) -> Array:
    bits = np.arange(count, dtype=np.uint32)
    for key in keys.view(np.uint32):
        bits ^= key
        for shift, multiplier in paging.MIXERS:
            bits = (bits ^ bits >> shift) * np.uint32(multiplier % 2**32)
    return np.minimum(((bits >> 1) + 0.5) * 2.0**-31, 1 - 2.0**-24)
