# mypy: ignore-errors
"""Attention to a paged cache. A program's M rows are the query heads that share one key head, for some tokens.

With `parts`, it has one token and a share of its keys, and `join_parts` adds up what it leaves there. In a batch
so large that it has all the keys, it writes the result itself.

Without `parts`, it takes the long spans among TURNS, since a program that finds a lone token costs almost as much.

With a PITCH, the cache is in fp8. Its scales then go to the scores and to the weights.
"""

import triton
import triton.language as tl

from anychip.kernels.triton.sources import fp8_pages
from anychip.kernels.triton.sources.slices import sliced_scores
from anychip.kernels.triton.sources.sums import carry_attention
from anychip.kernels.triton.sources.tiles import activate

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def paged_attention(
    q, cache, positions, starts, table, span_list, ends, sinks, bias, out, parts,
    spans, q_offset, q_head, q_row,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, PAGE: tl.constexpr, SPAN: tl.constexpr, PROGRAMS: tl.constexpr, SPARE: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, SLICE: tl.constexpr, DISTANCES: tl.constexpr,
    PITCH: tl.constexpr, CONVERTS: tl.constexpr, TURNS: tl.constexpr,
):  # fmt: skip
    TOKENS: tl.constexpr = M // GROUP if parts is None else 1
    shares = (SPAN + TOKENS - 1) // TOKENS if parts is None else count_shares(spans, KV_HEADS, PROGRAMS, SPARE)
    share, kv_head, span = own_span(spans, shares, KV_HEADS)
    stride, first_turn, end_turn = 0, 0, 1
    if TURNS > 1:
        stride, turns = tl.num_programs(0) // shares // KV_HEADS, tl.arange(0, TURNS)
        is_long = tl.load(span_list + 2 * (span - turns * stride) + 1, turns * stride <= span, 0) > 1
        first_turn, end_turn = tl.min(tl.where(is_long, turns, TURNS)), tl.max(tl.where(is_long, turns + 1, 0))
    for turn in range(first_turn, end_turn):
        _attend(
            q + q_offset, cache, positions, starts, table, span_list, ends, sinks, bias, out, parts, q_head, q_row,
            span - turn * stride, kv_head, share, shares, KV_HEADS, GROUP, SIZE, SCALE, WINDOW, SOFTCAP, PAGE, TOKENS,
            M, N, BLOCK, SLICE, DISTANCES, PITCH, CONVERTS,
        )  # fmt: skip


@triton.jit
def _attend(
    q, cache, positions, starts, table, span_list, ends, sinks, bias, out, parts, q_head, q_row,
    span, kv_head, share, shares,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, PAGE: tl.constexpr, TOKENS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    BLOCK: tl.constexpr, SLICE: tl.constexpr, DISTANCES: tl.constexpr, PITCH: tl.constexpr, CONVERTS: tl.constexpr,
):  # fmt: skip
    FP8: tl.constexpr = PITCH > 0
    first, count = tl.load(span_list + 2 * span), tl.load(span_list + 2 * span + 1)
    lead = tl.load(positions + first)
    if parts is None:
        first, lead = first + share * TOKENS, lead + share * TOKENS
        count = tl.where(count > 1, tl.minimum(count - share * TOKENS, TOKENS), 0)
        begin, end = first_key(lead, WINDOW, N), last_key(ends, first, lead + count - 1, count > 0) + 1
        wanted = count > 0
    else:
        begin, end = own_keys(ends, first, lead, share, shares, WINDOW, N)
        wanted = (count == 1) & ((begin < end) | (shares == 1))
    if wanted:
        token, head = tl.arange(0, M) // GROUP, kv_head * GROUP + tl.arange(0, M) % GROUP
        column = tl.arange(0, BLOCK)[None, :]
        in_row = (column < SIZE) | (SIZE == BLOCK)
        inside = (token < count)[:, None] & in_row
        places = (first + token).to(tl.int64) * q_row + head.to(tl.int64) * q_head
        q_block = tl.load(q + places[:, None] + column, inside, 0.0)
        table += tl.load(starts + first)
        if FP8:
            pages, q_range = fp8_pages.look_up(table, begin, end, PAGE, N), 1.0
            if SLICE == 0:
                q_range = fp8_pages.range_of(q_block)
                q_block = fp8_pages.narrowed(q_block, q_range)
        own = (lead + token)[:, None]
        latest = last_key(ends, first, own, True)

        peak, weight_sum = tl.full((M,), HIDDEN, tl.float32), tl.zeros((M,), tl.float32)
        total = tl.zeros((M, BLOCK), tl.float32)
        scale, high_sum, high = weight_sum, weight_sum, total  # in f32, a long row's rounding would show
        for start in range(begin, end, N):
            key = tl.multiple_of(start, N) + tl.arange(0, N)
            if FP8:
                k_rows, words = fp8_pages.locate(cache, pages, kv_head, key < end, KV_HEADS, PITCH, PAGE, N)
                k_rows, words, pages = (
                    k_rows[:, None],
                    words[None, :],
                    fp8_pages.look_up(table, start + N, end, PAGE, N),
                )
                factors, exponents = fp8_pages.key_scales(words) * (q_range * SCALE), fp8_pages.exponents(words)
            else:
                page = tl.load(table + key // PAGE, key < end, 0).to(tl.int64)
                k_rows = cache + (((page * (2 * KV_HEADS) + kv_head) * PAGE + key % PAGE) * SIZE)[:, None]
            rows = k_rows + column
            present = (key < end)[:, None] & in_row
            if SLICE > 0:
                q_rows = q + places[:, None]
                scores = sliced_scores(q_rows, (token < count)[:, None], k_rows, (key < end)[:, None], SIZE, SLICE, FP8)
            elif FP8:
                scores = fp8_pages.multiply(q_block, tl.load(rows, present, 0), None, CONVERTS, True)
            else:
                scores = tl.dot(q_block, tl.load(rows, present, 0.0).T, input_precision="ieee")
            scores = logits(
                scores, factors if FP8 else SCALE, key[None, :], own, latest, bias, head[:, None],
                WINDOW, SOFTCAP, DISTANCES,
            )  # fmt: skip
            peak, weights, decay = online_softmax(peak, scores, exponents if FP8 else None, 1)
            weight_sum = weight_sum * decay + tl.sum(weights, 1)
            values = tl.load(rows + KV_HEADS * PAGE * (PITCH if FP8 else SIZE), present, 0.0)
            if FP8:
                weights *= fp8_pages.value_scales(words)
                narrow = weights if q_block.dtype == tl.float32 else weights.to(tl.float16)
                total = fp8_pages.multiply(narrow, values, total * decay[:, None], CONVERTS, False)
            else:
                total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
            if q_block.dtype == tl.float32:
                scale, high_sum, high, weight_sum, total = carry_attention(
                    start, N, scale * decay, high_sum, high, weight_sum, total
                )

        if q_block.dtype == tl.float32:
            weight_sum, total = high_sum * scale + weight_sum, high * scale[:, None] + total
        if True if parts is None else shares == 1:
            factor = 1 / divisor(weight_sum, peak, ends, sinks, head)
            results = out + (((first + token).to(tl.int64) * (KV_HEADS * GROUP) + head) * SIZE)[:, None] + column
            tl.store(results, (total * factor[:, None]).to(out.dtype.element_ty), inside)
        else:
            mine = parts + ((span.to(tl.int64) * (KV_HEADS * GROUP) + head) * shares + share) * (BLOCK + 4)
            tl.store(mine[:, None] + column, total, (token == 0)[:, None])
            tl.store(mine + BLOCK, peak, token == 0)
            tl.store(mine + BLOCK + 1, weight_sum, token == 0)


@triton.jit
def logits(
    products, scale, key, own, latest, bias, head, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, DISTANCES: tl.constexpr
):
    """In base 2, of queries at `own` that see the keys up to the `latest`."""
    if SOFTCAP > 0:
        scores = activate(products * (scale / SOFTCAP), "tanh", False) * (SOFTCAP * LOG2_E)
    else:
        scores = products * (scale * LOG2_E)
    if bias is not None:
        distances = tl.minimum(tl.maximum(own - key, 0), DISTANCES - 1)
        scores += tl.load(bias + head * DISTANCES + distances).to(tl.float32) * LOG2_E
    visible = key <= latest
    if WINDOW > 0:
        visible &= key > own - WINDOW
    return tl.where(visible, scores, HIDDEN)


@triton.jit
def online_softmax(peak, scores, exponents, AXIS: tl.constexpr):
    """The new peak, the weights, and the decay of the earlier ones.

    With the `exponents` of the values' scales, the peak is that of the weights times those. So none is lost in f16.
    """
    new_peak = tl.maximum(peak, tl.max(scores if exponents is None else scores + exponents, AXIS))
    shift = tl.where(new_peak == HIDDEN, 0.0, new_peak)  # until a key is visible, -inf - -inf would be NaN
    return new_peak, tl.exp2(scores - tl.expand_dims(shift, AXIS)), tl.exp2(peak - shift)


@triton.jit
def own_span(spans, shares, KV_HEADS: tl.constexpr):
    """This program's share, key head and span."""
    share, kv_head = tl.program_id(0) % shares, tl.program_id(0) // shares % KV_HEADS
    span = spans - 1 - tl.program_id(0) // shares // KV_HEADS  # a prompt's last spans have the most work
    return share, kv_head, span


@triton.jit
def own_keys(ends, token, position, share, shares, WINDOW: tl.constexpr, N: tl.constexpr):
    """The range of a lone token's keys that is this share."""
    last = last_key(ends, token, position, True)
    length = share_length(position, last, shares, WINDOW, N)
    begin = first_key(position, WINDOW, N) + share * length
    return begin, tl.minimum(begin + length, last + 1)


@triton.jit
def count_shares(spans, KV_HEADS: tl.constexpr, PROGRAMS: tl.constexpr, SPARE: tl.constexpr):
    """Of one token's keys, so that there are about PROGRAMS in all."""
    return (PROGRAMS - 1) // (spans * KV_HEADS + SPARE) + 1


@triton.jit
def first_key(position, WINDOW: tl.constexpr, N: tl.constexpr):
    return tl.maximum(position + 1 - WINDOW, 0) // N * N if WINDOW > 0 else position * 0


@triton.jit
def last_key(ends, token, position, exists):
    """The last that a token at `position` sees, or -1. `token` is any of its span."""
    if ends is not None:
        position = tl.maximum(position, tl.load(ends + token, exists, 0) - 1)
    return position


@triton.jit
def share_length(position, last, shares, WINDOW: tl.constexpr, N: tl.constexpr):
    return ((last - first_key(position, WINDOW, N)) // (shares * N) + 1) * N


@triton.jit
def divisor(weight_sum, peak, ends, sinks, head):
    """The softmax's. Where a sink's weight overflows, the result is rightly zero."""
    if sinks is not None:
        weight_sum += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - tl.where(peak == HIDDEN, 0.0, peak))
    if ends is not None:  # there may be no keys
        weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    return weight_sum
