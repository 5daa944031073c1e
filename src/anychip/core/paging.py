"""The arrays of one step of generation, which the engine writes and the kernels read. They are part of the format.

A step has tokens of several sequences, one after another. All its arrays are i32, with floats as their bits.

| Input | Shape | Holds |
| `tokens` | [tokens] | Ids. `-1 - n` stands for the token that row `n` of the previous step chose |
| `positions` | [tokens] | Each one's place in its sequence |
| `starts` | [tokens] | Where its sequence's pages begin in `table` |
| `spans` | [spans, 2] | The first and the count of up to `SPAN` neighbouring tokens of one sequence |
| `rows` | [rows] | The tokens that get logits, and a choice of the next token |
| `settings` | [rows, SETTINGS] | How to choose |
| `edits` | [edits, 3] | A token, what to divide its logit by (or multiply, if that is negative), and what to add |
|  |  | In a step with `penalties`, the divisor is negated if the token has been generated |
| `table` | [entries] | The block tables of all its sequences, one after another |
| `previous` | [any, CHOICE] | The previous step's choices |
| `caches.N` | [pages, 2, heads, PAGE, size] | One layer's KV cache, or else [slots, ...] with its recurrent state |

The caches of a `CacheGroup` have their pages in common. `starts` is for the first group. A step takes these inputs
only if its model needs them, and a zero in any of them means nothing special:

| `starts_G` | [tokens] | As `starts`, for group G. A sliding window's may lie before the pages that it still has |
| `runs` | [spans, 3] | For each sequence: its first token, their count, and the slot of its state so far |
| `saves` | [tokens] | The slot that gets the state after this token |
| `embeddings` | [embeddings, width] | Floats, from an encoder or a vision tower |
| `encoder_positions`, `encoder_starts` | [embeddings] | Where the keys and values of an encoder's embeddings go |
| `ends` | [tokens] | The keys before this are visible anyway: the encoder's, or all of the token's image |
| `sources` | [tokens] | The row of `embeddings` that stands for the token, from 1 |
| `rope_offsets` | [tokens, 3] | What to add to its position, on each axis |
| `penalties` | [rows, PENALTIES] | Min-p, and the penalties for a row's own token, which the host may not know yet |
| `mask_numbers` | [rows] | The row's mask in `masks`, from 1 |
| `masks` | [words] | One after another. A mask allows token `t` with bit `t % 32` of its word `t // 32` |
| `fp8` | [1 to 3] | Only its size counts. `fp8_cache` describes those, and the pages that the KV caches have with 2 |
| `lora_ranks`, `lora_tiles`, `lora.N` | | The adapters, as `core.lora` describes |

The results are `logits`, `choices`, and each `caches.N`, which is updated in place. All are found by their names.
"""

import struct
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct, field

from anychip.core import lora
from anychip.core.dtypes import Array
from anychip.core.sizes import ceil_div

PAGE, SPAN = 16, 64  # tokens
MAX_ROWS, MAX_TOP_LOGPROBS = 4096, 20

# What the fallback of an op may need from the runtime, as a `SiteChoice` lists it.
HOST_SAMPLING, ZEROED_CACHE, FLOAT_CACHE = "host-sampling", "zeroed-cache", "float-cache"

# A row of `settings`. Temperature 0 takes the likeliest token, and top-k 0 is none. The keys seed the noise.
TEMPERATURE, TOP_P, TOP_K, KEY, OTHER_KEY, TOP_LOGPROBS, FIRST_EDIT, EDITS = range(SETTINGS := 8)
_SETTINGS = struct.Struct("=ffiQiii")
# A row of `penalties`. Unless REPETITION is 0, the row's own token was generated, and the edits do not count it yet.
MIN_P, REPETITION, PRESENCE, FREQUENCY = range(PENALTIES := 4)
# A row of choices has pairs of a token and its log-probability: the chosen one, and then the likeliest ones.
CHOICE = 2 * (1 + MAX_TOP_LOGPROBS)
# A token's noise comes from two rounds of: xor with a key, and these multipliers, each after a shift and an xor.
# They are those of Chris Wellons's lowbias32.
MIXERS = ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32))

# For each input but the caches, the name of its first size, and its other sizes.
INPUTS: dict[str, tuple[str, tuple[int, ...]]] = {
    **dict.fromkeys(("tokens", "positions", "starts"), ("tokens", ())),
    "spans": ("spans", (2,)),
    "rows": ("rows", ()),
    "settings": ("rows", (SETTINGS,)),
    "edits": ("edits", (3,)),
    "table": ("entries", ()),
    "previous": ("previous", (CHOICE,)),
}
CACHES, LOGITS, CHOICES, EMBEDDINGS, FP8 = "caches", "logits", "choices", "embeddings", "fp8"
MASKS, MASK_NUMBERS = "masks", "mask_numbers"
# The same for the inputs that only some steps take, but for `embeddings`. Any `starts_G` is like `starts`.
EXTRAS: dict[str, tuple[str, tuple[int, ...]]] = {
    **dict.fromkeys(("saves", "ends", "sources"), ("tokens", ())),
    **dict.fromkeys(("encoder_positions", "encoder_starts"), (EMBEDDINGS, ())),
    "runs": ("spans", (3,)),
    "rope_offsets": ("tokens", (3,)),
    "penalties": ("rows", (PENALTIES,)),
    MASK_NUMBERS: ("rows", ()),
    MASKS: (MASKS, ()),
    FP8: (FP8, ()),
    lora.RANKS: ("tokens", (2,)),
    lora.TILES: (lora.TILES, (lora.HEAD + lora.TILE,)),
}
ADAPTERS = "adapters"  # among a batch's extras, the number of each token's adapter. A stepper makes its lists of that.


class CacheGroup(Struct, frozen=True):
    """Layers whose caches hold the same tokens in pages of the same numbers. A recurrent layer's page is one state."""

    kind: Literal["full", "sliding", "recurrent", "cross"] = field(name="kind")
    caches: tuple[int, ...] = field(name="caches")
    window: int = field(name="window", default=0)  # for "cross", the most that the encoder gives, if that is known


def first_kept_page(position: int, window: int, size: int = PAGE) -> int:
    """The first page that kernels may read for a chunk from `position` on. They start up to a span too early."""
    return max((position + 1 - window) // size - SPAN // PAGE, 0) if window else 0


def mask_words(vocabulary: int) -> int:
    return ceil_div(vocabulary, 32)


def starts_of(group: int) -> str:
    return f"starts_{group}" if group else "starts"


def shape_of(name: str) -> tuple[str, tuple[int, ...]] | None:
    """An integer input's entry in `INPUTS` or `EXTRAS`."""
    return INPUTS.get(name.rstrip("0123456789").removesuffix("_")) or EXTRAS.get(name)


class Batch(NamedTuple):
    """The input arrays of one step, as the table above describes them."""

    tokens: Array
    positions: Array
    starts: Array
    spans: Array
    rows: Array
    settings: Array
    edits: Array
    table: Array
    extras: Mapping[str, Array]

    def arrays(self) -> dict[str, Array]:
        return dict(zip(self._fields, self[:-1], strict=False)) | dict(self.extras)


class Pages(NamedTuple):
    """A sequence's block table in one group."""

    numbers: Sequence[int]
    dropped: int = 0  # pages before those, which have left a sliding window


class States(NamedTuple):
    """The slots of a chunk's recurrent state."""

    source: int  # 0 at the start of a sequence
    saves: Mapping[int, int]  # by the position of the token after which each is written


class Encoded(NamedTuple):
    """The pages of an encoder's keys and values."""

    numbers: Sequence[int]
    length: int
    embeddings: Array | None = None  # if this step is to fill the pages


class ImageRows(NamedTuple):
    """The embeddings that stand for an image's tokens."""

    start: int  # position
    embeddings: Array
    bidirectional: bool
    is_text: Array | None = None  # for each row. Such a token keeps its own embedding.


class SequenceChunk(NamedTuple):
    """The tokens that one sequence adds in a step: a chunk of its prefill, or one token of decode."""

    tokens: Sequence[int]
    first: int  # position
    groups: Sequence[Pages | States | Encoded]
    wanted: int  # how many of its last tokens get a row
    images: Sequence[ImageRows] = ()  # those that it has tokens of. A bidirectional one ends within it.
    rope_offsets: Array | None = None
    adapter: int = 0  # the number of its LoRA adapter, from 1
    decodes: bool = False  # each token is a span of its own, so that a GPU shares out its keys


class SamplingRow(NamedTuple):
    """The sampling settings of one row of logits."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    key: int = 0  # 64 bits
    top_logprobs: int = 0
    edits: Array | None = None
    penalties: tuple[float, float, float, float] | None = None
    mask: Array | None = None


def make_batch(chunks: Sequence[SequenceChunk], rows: Sequence[SamplingRow]) -> Batch:
    """The inputs of a step. No array is empty, and the block table starts with page 0, which belongs to no sequence."""
    arrays, embeddings = defaultdict[str, "array[int]"](lambda: array("i")), list[Array]()
    tokens, positions, spans, wanted, table = map(arrays.__getitem__, ("tokens", "positions", "spans", "rows", "table"))
    table.append(0)
    for chunk in chunks:
        first, count = len(tokens), len(chunk.tokens)
        tokens.extend(chunk.tokens)
        if count == chunk.wanted == 1:  # as most are
            spans.fromlist([first, 1])
            positions.append(chunk.first)
            wanted.append(first)
        else:
            spans.fromlist([n for start, end in _spans(chunk) for n in (first + start, end - start)])
            positions.extend(range(chunk.first, chunk.first + count))
            wanted.extend(range(first + count - chunk.wanted, first + count))
        for number, group in enumerate(chunk.groups):
            _add_group(arrays, embeddings, chunk, number, group)
    flat = {name: np.frombuffer(each, np.int32) for name, each in arrays.items()}
    flat["rows"], flat["spans"] = np.frombuffer(wanted or bytes(4), np.int32), flat["spans"].reshape(-1, 2)
    flat |= _for_sampling(rows or [SamplingRow()])
    flat.setdefault("starts", np.zeros(len(tokens), np.int32))
    if "runs" in flat:
        flat["runs"] = np.pad(flat["runs"].reshape(-1, 3), ((0, len(spans) // 2 - len(chunks)), (0, 0)))
    if embeddings:
        flat[EMBEDDINGS] = np.concatenate(embeddings)
    if any(chunk.adapter or chunk.images or chunk.rope_offsets is not None for chunk in chunks):
        if any(numbers := [chunk.adapter for chunk in chunks]):
            flat[ADAPTERS] = np.repeat(np.array(numbers, np.int16), [len(chunk.tokens) for chunk in chunks])
        if any(chunk.images or chunk.rope_offsets is not None for chunk in chunks):
            flat |= _for_images(chunks, len(tokens))
    return Batch._make([*map(flat.pop, Batch._fields[:-1]), flat])


def _for_sampling(rows: Sequence[SamplingRow]) -> dict[str, Array]:
    settings, edits, edited = bytearray(), [np.zeros((1, 3), np.int32)], 1
    for temperature, top_p, top_k, key, top_logprobs, own, _, _ in rows:
        count = 0 if own is None else len(own)
        settings += _SETTINGS.pack(temperature, top_p, top_k, key, top_logprobs, edited, count)
        if own is not None:
            edits.append(own)
            edited += count
    found = {"settings": np.frombuffer(settings, np.int32).reshape(-1, SETTINGS), "edits": np.concatenate(edits)}
    if any(row.penalties for row in rows):
        found["penalties"] = np.array([row.penalties or (0,) * PENALTIES for row in rows], np.float32).view(np.int32)
    if masks := [row.mask for row in rows if row.mask is not None]:
        found |= {MASKS: np.concatenate(masks), MASK_NUMBERS: _mask_numbers([row.mask is not None for row in rows])}
    return found


def with_mask_numbers(batch: Batch, masked: Any) -> Batch:
    """The batch with a mask to come for each row that is `masked`, in the order of those rows."""
    return batch._replace(extras={**batch.extras, MASK_NUMBERS: _mask_numbers(masked)})


def _mask_numbers(masked: Any) -> Array:
    return np.where(masked, np.cumsum(masked), 0).astype(np.int32)


def _spans(chunk: SequenceChunk) -> list[tuple[int, int]]:
    """No span crosses the edge of a bidirectional image, since all its tokens have one end."""
    count = len(chunk.tokens)
    if chunk.decodes:
        return list(pairwise(range(count + 1)))
    edges = (x.start + n - chunk.first for x in chunk.images if x.bidirectional for n in (0, len(x.embeddings)))
    parts = pairwise(sorted({0, count, *(edge for edge in edges if 0 < edge < count)}))
    return [(start, min(start + SPAN, end)) for begin, end in parts for start in range(begin, end, SPAN)]


def _add_group(
    arrays: Mapping[str, "array[int]"], embeddings: list[Array], chunk: SequenceChunk, number: int, group: Any
) -> None:
    count, table = len(chunk.tokens), arrays["table"]
    if isinstance(group, States):
        arrays["runs"].extend((len(arrays["tokens"]) - count, count, group.source))
        arrays["saves"].extend([group.saves.get(position, 0) for position in range(chunk.first, chunk.first + count)])
        return
    dropped = group.dropped if isinstance(group, Pages) else 0
    arrays[starts_of(number)].fromlist([len(table) - dropped] * count)
    if isinstance(group, Encoded):
        arrays["ends"].extend([group.length] * count)
        if group.embeddings is not None:
            arrays["encoder_positions"].extend(range(group.length))
            arrays["encoder_starts"].extend([len(table)] * group.length)
            embeddings.append(group.embeddings)
    table.extend(group.numbers)


def _for_images(chunks: Sequence[SequenceChunk], count: int) -> dict[str, Array]:
    sources, ends, offsets = (np.zeros(shape, np.int32) for shape in (count, count, (count, 3)))
    embeddings, first, rows = list[Array](), 0, 1
    for chunk in chunks:
        last = chunk.first + len(chunk.tokens)
        for image in chunk.images:
            start, end = max(image.start, chunk.first), min(image.start + len(image.embeddings), last)
            own = slice(first + start - chunk.first, first + end - chunk.first)
            sources[own], ends[own] = np.arange(rows, rows + end - start), end * image.bidirectional
            sources[own] *= True if image.is_text is None else ~image.is_text[start - image.start : end - image.start]
            embeddings.append(image.embeddings[start - image.start : end - image.start])
            rows += end - start
        if chunk.rope_offsets is not None:
            offsets[first : first + len(chunk.tokens)] = chunk.rope_offsets
        first += len(chunk.tokens)
    found = {"sources": sources, "ends": ends, "rope_offsets": offsets}
    return found | ({EMBEDDINGS: np.concatenate([embeddings[0][:1], *embeddings])} if embeddings else {})


def logit_edits(tokens: Any, divisors: Any, addends: Any) -> Array:
    """The `edits` of one row, for penalties and logit bias. The tokens must all differ."""
    edits = np.empty((len(tokens), 3), np.int32)
    edits[:, 0], edits.view(np.float32)[:, 1], edits.view(np.float32)[:, 2] = tokens, divisors, addends
    return edits


def unmarked(edits: Array) -> Array:
    """The edits without the signs that mark generated tokens."""
    return edits & np.array([-1, 2**31 - 1, -1], np.int32)
