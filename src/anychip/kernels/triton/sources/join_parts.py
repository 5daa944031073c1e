# mypy: ignore-errors
"""The reduction of split-KV decode (flash-decoding): add up the shares of one token's attention.

A program has a head.
"""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.paged_attention import (
    HIDDEN,
    count_shares,
    divisor,
    first_key,
    last_key,
    share_length,
)


@triton.jit
def join_parts(
    partials, positions, span_list, ends, sinks, out, spans,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr,
    PROGRAMS: tl.constexpr, SPARE: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    span, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    token = tl.load(span_list + 2 * span)
    if tl.load(span_list + 2 * span + 1) == 1:
        position, shares = tl.load(positions + token), count_shares(spans, KV_HEADS, PROGRAMS, SPARE)
        last = last_key(ends, token, position, True)
        length = share_length(position, last, shares, WINDOW, N)
        count = (last - first_key(position, WINDOW, N)) // length + 1
        if ends is not None:
            count = tl.where(last < 0, 0, count)
        partials += tl.program_id(0).to(tl.int64) * shares * (BLOCK + 4)
        out += (token.to(tl.int64) * HEADS + head) * SIZE
        if count <= 4:  # the block for many would be mostly wasted work
            _join(partials, count, ends, sinks, head, out, 4, SIZE, BLOCK)
        else:
            _join(partials, count, ends, sinks, head, out, PROGRAMS // SPARE, SIZE, BLOCK)


@triton.jit
def _join(partials, count, ends, sinks, head, out, MOST: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    share, column = tl.arange(0, MOST), tl.arange(0, BLOCK)
    theirs, used = partials + share * (BLOCK + 4), share < count
    peaks, sums = tl.load(theirs + BLOCK, used, HIDDEN), tl.load(theirs + BLOCK + 1, used, 0.0)
    parts = tl.load(theirs[:, None] + column[None, :], used[:, None], 0.0)
    peak = tl.max(peaks)
    decays = tl.exp2(peaks - peak)
    if ends is not None:  # there may be no parts
        decays = tl.where(used, decays, 0.0)
    result = tl.sum(parts * decays[:, None], 0) / divisor(tl.sum(sums * decays), peak, ends, sinks, head)
    tl.store(out + column, result.to(out.dtype.element_ty), column < SIZE)
