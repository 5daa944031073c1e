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
| `table` | [entries] | The block tables of all its sequences, one after another |
| `previous` | [any, CHOICE] | The previous step's choices |
| `caches.N` | [pages, 2, heads, PAGE, size] | The KV cache of layer N |

The results are `logits`, `choices`, and each `caches.N`, which is updated in place. All are found by their names.
"""

import struct
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anychip.core.dtypes import Array

PAGE, SPAN = 16, 64  # tokens
MAX_ROWS, MAX_TOP_LOGPROBS = 4096, 20

# What the fallback of an op may need from the runtime, as a `SiteChoice` lists it.
HOST_SAMPLING, ZEROED_CACHE = "host-sampling", "zeroed-cache"

# A row of `settings`. Temperature 0 takes the likeliest token, and top-k 0 is none. The keys seed the noise.
TEMPERATURE, TOP_P, TOP_K, KEY, OTHER_KEY, TOP_LOGPROBS, FIRST_EDIT, EDITS = range(SETTINGS := 8)
_SETTINGS = struct.Struct("=ffiIIiii")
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
CACHES, LOGITS, CHOICES = "caches", "logits", "choices"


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


class SequenceChunk(NamedTuple):
    """The tokens that one sequence adds in a step: a chunk of its prefill, or one token of decode."""

    tokens: Sequence[int]
    first: int  # position
    pages: Sequence[int]
    wanted: int  # how many of its last tokens get a row


class SamplingRow(NamedTuple):
    """The sampling settings of one row of logits."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    key: int = 0  # 64 bits
    top_logprobs: int = 0
    edits: Array | None = None


def make_batch(chunks: Sequence[SequenceChunk], rows: Sequence[SamplingRow]) -> Batch:
    """The inputs of a step. No array is empty, and the block table starts with page 0, which belongs to no sequence."""
    tokens, positions, starts, spans, wanted, table = (array("i") for _ in range(6))
    table.append(0)
    for chunk in chunks:
        first, count = len(tokens), len(chunk.tokens)
        for done in range(0, count, SPAN):
            spans.extend((first + done, min(count - done, SPAN)))
        tokens.extend(chunk.tokens)
        positions.extend(range(chunk.first, chunk.first + count))
        starts.extend([len(table)] * count)
        wanted.extend(range(first + count - chunk.wanted, first + count))
        table.extend(chunk.pages)
    settings, edits, edited = bytearray(), [np.zeros((1, 3), np.int32)], 1
    for row in rows or [SamplingRow()]:
        count = 0 if row.edits is None else len(row.edits)
        settings += _SETTINGS.pack(*row[:3], row.key & 0xFFFFFFFF, row.key >> 32, row.top_logprobs, edited, count)
        edits += [] if row.edits is None else [row.edits]
        edited += count
    flat = [np.frombuffer(each, np.int32) for each in (tokens, positions, starts, spans, wanted or bytes(4), settings)]
    shaped = *flat[:3], flat[3].reshape(-1, 2), flat[4], flat[5].reshape(-1, SETTINGS)
    return Batch._make([*shaped, np.concatenate(edits), np.frombuffer(table, np.int32)])


def logit_edits(tokens: Any, divisors: Any, addends: Any) -> Array:
    """The `edits` of one row, for penalties and logit bias. The tokens must all differ."""
    edits = np.empty((len(tokens), 3), np.int32)
    edits[:, 0], edits.view(np.float32)[:, 1], edits.view(np.float32)[:, 2] = tokens, divisors, addends
    return edits
