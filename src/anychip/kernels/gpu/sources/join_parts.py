# mypy: ignore-errors
"""Add up the shares of a lone token's attention. A program has one head."""

import triton
import triton.language as tl

from anychip.kernels.gpu.sources.paged_attention import HIDDEN, count_shares, first_key, share_length


@triton.jit
def join_parts(
    partials, positions, span_list, out, spans,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr,
    PROGRAMS: tl.constexpr, SPARE: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    span, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    token = tl.load(span_list + 2 * span)
    if tl.load(span_list + 2 * span + 1) == 1:
        position, shares = tl.load(positions + token), count_shares(spans, KV_HEADS, PROGRAMS, SPARE)
        share, column = tl.arange(0, PROGRAMS // SPARE), tl.arange(0, BLOCK)
        used = first_key(position, WINDOW, N) + share * share_length(position, shares, WINDOW, N) <= position
        theirs = partials + (tl.program_id(0).to(tl.int64) * shares + share) * (BLOCK + 4)
        peaks = tl.load(theirs + BLOCK, used, HIDDEN)
        decays = tl.exp2(peaks - tl.max(peaks))
        total = tl.sum(tl.load(theirs[:, None] + column[None, :], used[:, None], 0.0) * decays[:, None], 0)
        result = total / tl.sum(tl.load(theirs + BLOCK + 1, used, 0.0) * decays)
        tl.store(
            out + (token.to(tl.int64) * HEADS + head) * SIZE + column, result.to(out.dtype.element_ty), column < SIZE
        )
