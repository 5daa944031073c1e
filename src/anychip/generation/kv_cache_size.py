"""The size of the KV cache in pages of each group, and so the longest sequence that it can hold."""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

from anychip.core.paging import PAGE, SPAN, CacheGroup
from anychip.core.sizes import ceil_div
from anychip.errors import InputError
from anychip.runtime.device import Device
from anychip.runtime.step_layout import StepLayout

_MODEST, _FOR_ONE_SEQUENCE = 1 << 28, 1 << 30  # bytes, where memory is shared with everything else
_SHARE, _RESERVE = 0.9, 1 << 29  # of a GPU's free memory; and the bytes of that which a step's own values get
_EMULATED_PAGES = 512  # lavapipe's buffers are small, and its loops short
_USUAL = 2048  # tokens of a sequence, for dividing memory among groups
_SOME = 8
_SHORT = 256  # tokens of a sequence, for the default limit on their number
_MIN_SEQUENCES, _LOGITS_SHARE = 256, 0.05  # that limit; and of the free memory, what the logits of a step may take
_SCORING = 1 << 28  # bytes that a step's logits may take for the logprobs of prompts
_STEPS = 1024  # in which the number of sequences is searched


class CacheSize(NamedTuple):
    """The outcome of sizing a cache."""

    pages: list[int]  # by group
    max_length: int  # of a sequence, in tokens
    sequence_bytes: int  # the least that one so long needs


def _needed(group: CacheGroup, length: int, chunk: int) -> int:
    """The pages of one sequence, whose chunks may have to be as long as `chunk`."""
    if group.kind == "recurrent":
        return 3  # its state, and snapshots
    if group.kind == "sliding":
        return min(ceil_div(length, PAGE), ceil_div(group.window + SPAN + chunk, PAGE) + 1)
    return ceil_div(group.window or length, PAGE)


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(1, most + 1), True, key=lambda n: not fits(n))


def default_limits(device: Device, layout: StepLayout, vocabulary: int, given: int | None) -> tuple[int, int]:
    """The sequences and the tokens of a step. A GPU takes as many short sequences as its cache will hold."""
    free, sequences = device.free_bytes(), _MIN_SEQUENCES
    each = sum(
        _needed(group, _SHORT, 1) * sum(sizes) for group, sizes in zip(layout.groups, layout.page_bytes, strict=True)
    )
    logits = min(free * _LOGITS_SHARE, device.max_buffer_bytes()) / (8 * vocabulary)  # with the sampler's copy
    while 2 * sequences <= min((given or free * _SHARE) / each, logits, device.max_batched_tokens / 2):
        sequences *= 2
    return sequences, device.max_batched_tokens * (2 if 4 * sequences > device.max_batched_tokens > 1024 else 1)


def max_scored(device: Device, vocabulary: int) -> int:
    """The tokens of prompts that get their logprobs in one step. Each needs logits, and the sampler's copy of those."""
    return min(max(min(_SCORING, device.max_buffer_bytes() // 2) // (8 * vocabulary), 1), _MIN_SEQUENCES)


def size_kv_cache(
    device: Device, layout: StepLayout, max_length: int | None, wanted: int | None, given: int | None,
    sequences: int, chunk: int, min_chunk: int, drafts: int = 0, share: float = 1.0,
) -> CacheSize:  # fmt: skip
    """`max_length` is the model's limit, and `wanted` and `given` are the user's length and bytes.

    A step has up to `chunk` tokens, and must be able to have `min_chunk`. A sequence may have `drafts`. A model
    that has another beside it gets a `share` of the given or free bytes.

    One sequence of the greatest length comes first. The rest is for more sequences of a usual length, and then for
    longer ones.
    """
    if wanted and max_length and wanted > max_length:
        raise InputError(f"max_model_len is {wanted}, but the model has positions for only {max_length} tokens.")
    groups, each, length = layout.groups, list(map(sum, layout.page_bytes)), wanted or max_length or 1 << 17
    limit = min(device.max_cache_bytes, device.max_buffer_bytes())
    limits = [limit // max(sizes) - 1 for sizes in layout.page_bytes]

    def total(pages: list[int]) -> int:
        return sum(count * size for count, size in zip(pages, each, strict=True))

    def one(tokens: int) -> list[int]:
        return [_needed(group, tokens, min_chunk) for group in groups]

    # Unless the user has chosen, the longest sequence leaves room for the windows and the states of some others.
    bounded = [count * (group.kind != "full") for count, group in zip(one(min(length, _USUAL)), groups, strict=True)]
    spare = 0 if given else min(total(bounded) * (min(sequences, _SOME) - 1), _FOR_ONE_SEQUENCE)
    if given:
        budget = int(given * share)
    elif free := device.free_bytes():
        budget = int((free * _SHARE - min(_RESERVE, free / 4)) * share)
    else:
        budget = max(_MODEST, spare + max(min(total(one(length)), _FOR_ONE_SEQUENCE), total(one(wanted or PAGE))))
        if device.emulated:
            limits = [min(n, max(_EMULATED_PAGES, own)) for n, own in zip(limits, one(wanted or PAGE), strict=True)]

    def fits(pages: list[int], spare: int = 0) -> bool:
        return total(pages) <= budget - spare and all(count <= most for count, most in zip(pages, limits, strict=True))

    spare = 0 if wanted else max(min(spare, budget // 2, budget - total(one(min(length, _USUAL)))), 0)
    possible = min(length, PAGE * _largest(ceil_div(length, PAGE), lambda n: fits(one(n * PAGE), spare)))
    if possible < (wanted or 1):
        needed = total(one(wanted or PAGE))
        amount = f"{needed} bytes" if share == 1 else f"{int(needed / share) + 1} bytes, with the draft model's cache"
        raise InputError(
            f"A cache of {possible} tokens cannot hold a sequence of {wanted or PAGE}, which takes {amount}."
            " Raise kv_cache_bytes, or lower max_model_len."
        )

    def many(count: float, tokens: int) -> list[int]:
        spares = {"sliding": ceil_div(chunk, PAGE) * (count > 2), "recurrent": drafts * (count >= 1)}
        ahead = [spares.get(group.kind, 0) for group in groups]
        parts = zip(one(tokens), ahead, one(possible), limits, strict=True)
        return [min(max(math.floor(own * count) + more, least), most) for own, more, least, most in parts]

    usual = min(possible, _USUAL)
    count = _largest(sequences * _STEPS, lambda n: fits(many(n / _STEPS, usual))) / _STEPS
    tokens = max(_largest(possible, lambda n: fits(many(count, n))), usual) if count == sequences else usual
    pages = many(count, tokens)
    if given:
        pages[0] = min(pages[0] + (budget - total(pages)) // each[0], limits[0])
    return CacheSize(pages, possible, total(one(possible)))
