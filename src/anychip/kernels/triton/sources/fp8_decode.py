# mypy: ignore-errors
"""Split-KV decode from a cache in fp8, for 16-bit queries on NVIDIA's chips. It leaves parts as `paged_attention` does.

That kernel would need too many instructions for each byte to keep up with memory. This one has a third as many:

- Keys and values are the products' left sides, so the M query heads are padded to 8 and not to 16.
- Codes are read in pairs, since only 16-bit elements can be transposed. Even and odd columns are multiplied apart.
"""

import triton
import triton.language as tl

from anychip.kernels.triton.sources import fp8_pages, machine
from anychip.kernels.triton.sources.paged_attention import (
    HIDDEN,
    count_shares,
    divisor,
    logits,
    online_softmax,
    own_keys,
    own_span,
)


@triton.jit
def fp8_decode(
    q, cache, positions, starts, table, span_list, ends, sinks, bias, out, parts, spans, q_offset, q_head, q_row,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PITCH: tl.constexpr, CONVERTS: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, DISTANCES: tl.constexpr, PAGE: tl.constexpr,
    PROGRAMS: tl.constexpr, SPARE: tl.constexpr, M: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    shares = count_shares(spans, KV_HEADS, PROGRAMS, SPARE)
    share, kv_head, span = own_span(spans, shares, KV_HEADS)
    token, count = tl.load(span_list + 2 * span), tl.load(span_list + 2 * span + 1)
    own = tl.load(positions + token)
    begin, end = own_keys(ends, token, own, share, shares, WINDOW, N)
    if (count == 1) & ((begin < end) | (shares == 1)):
        member, pair = tl.arange(0, M)[None, :], tl.arange(0, BLOCK // 2)
        head = kv_head * GROUP + tl.minimum(member, GROUP - 1)
        evens = q + q_offset + token.to(tl.int64) * q_row + head.to(tl.int64) * q_head + 2 * pair[:, None]
        q_even, q_odd = (
            tl.load(evens, 2 * pair[:, None] < SIZE, 0.0),
            tl.load(evens + 1, 2 * pair[:, None] + 1 < SIZE, 0.0),
        )
        q_range = tl.maximum(fp8_pages.range_of(q_even), fp8_pages.range_of(q_odd))
        q_even, q_odd = fp8_pages.narrowed(q_even, q_range), fp8_pages.narrowed(q_odd, q_range)
        table += tl.load(starts + token)
        in_row = (pair < PITCH // 2) | (PITCH == BLOCK)

        peak, weight_sums = tl.full((M,), HIDDEN, tl.float32), tl.zeros((N, M), tl.float32)
        even, odd = tl.zeros((BLOCK // 2, M), tl.float32), tl.zeros((BLOCK // 2, M), tl.float32)
        pages = fp8_pages.look_up(table, begin, end, PAGE, N)
        for start in range(begin, end, N):
            key = start + tl.arange(0, N)
            rows, words = fp8_pages.locate(cache, pages, kv_head, key < end, KV_HEADS, PITCH, PAGE, N)
            rows, words = rows.to(tl.pointer_type(tl.int16)), words[:, None]
            pages = fp8_pages.look_up(table, start + N, end, PAGE, N)
            keys = tl.load(rows[:, None] + pair[None, :], (key < end)[:, None] & in_row[None, :], 0)
            k_even, k_odd = machine.unpack_fp8_pair(keys, CONVERTS)
            scores = tl.dot(k_odd, q_odd, tl.dot(k_even, q_even))
            factors = fp8_pages.key_scales(words) * (q_range * SCALE)
            scores = logits(scores, factors, key[:, None], own, end - 1, bias, head, WINDOW, SOFTCAP, DISTANCES)
            peak, weights, decay = online_softmax(peak, scores, fp8_pages.exponents(words), 0)
            weight_sums = weight_sums * decay[None, :] + weights
            weights = (weights * fp8_pages.value_scales(words)).to(tl.float16)
            rows += KV_HEADS * PAGE * PITCH // 2  # they are loaded transposed, or Triton would not prefetch them
            values = tl.load(rows[None, :] + pair[:, None], (key < end)[None, :] & in_row[:, None], 0)
            v_even, v_odd = machine.unpack_fp8_pair(values, CONVERTS)
            even, odd = tl.dot(v_even, weights, even * decay[None, :]), tl.dot(v_odd, weights, odd * decay[None, :])

        peaks, weight_sum = peak[None, :], tl.sum(weight_sums, 0)[None, :]
        if shares == 1:
            factor, column = 1 / divisor(weight_sum, peaks, ends, sinks, head), 2 * pair[:, None]
            results = out + (token.to(tl.int64) * (KV_HEADS * GROUP) + head) * SIZE + column
            tl.store(results, (even * factor).to(out.dtype.element_ty), (member < GROUP) & (column < SIZE))
            tl.store(results + 1, (odd * factor).to(out.dtype.element_ty), (member < GROUP) & (column + 1 < SIZE))
        else:
            mine = parts + ((span.to(tl.int64) * (KV_HEADS * GROUP) + head) * shares + share) * (BLOCK + 4)
            tl.store(mine + 2 * pair[:, None], even, member < GROUP)
            tl.store(mine + 2 * pair[:, None] + 1, odd, member < GROUP)
            tl.store(mine + BLOCK, peaks, member < GROUP)
            tl.store(mine + BLOCK + 1, weight_sum, member < GROUP)
