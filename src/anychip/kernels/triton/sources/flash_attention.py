# mypy: ignore-errors
"""Attention with an online softmax. A program owns M queries of one head, and visits the keys N at a time."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.inlined import is_inlined
from anychip.kernels.triton.sources.products import multiply
from anychip.kernels.triton.sources.slices import sliced_scores
from anychip.kernels.triton.sources.sums import carry_attention

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def flash_attention(
    q, k, v, mask, out,
    queries, keys,
    q_offset, q_batch, q_head, q_row,
    k_offset, k_batch, k_head, k_row,
    v_offset, v_batch, v_head, v_row,
    out_offset, out_batch, out_head, out_row,
    mask_offset, mask_batch, mask_head, mask_row, mask_column,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    SCALE: tl.constexpr, CAUSAL: tl.constexpr, ADDITIVE: tl.constexpr, KEY_MASK: tl.constexpr,
    WINDOW: tl.constexpr, PRECISION: tl.constexpr, EMPTY_IS_ZERO: tl.constexpr, WHOLE_BLOCKS: tl.constexpr,
    FILL: tl.constexpr, CARRY: tl.constexpr, SLICE: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, HEAD_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    blocks = (queries + M - 1) // M
    # The last queries see the most keys under a causal mask, so they start first.
    top = (blocks - 1 - tl.program_id(0) % blocks) * M
    batch = (tl.program_id(0) // blocks // HEADS).to(tl.int64)
    head = (tl.program_id(0) // blocks % HEADS).to(tl.int64)
    q += q_offset + batch * q_batch + head * q_head
    k += k_offset + batch * k_batch + head // GROUP * k_head
    v += v_offset + batch * v_batch + head // GROUP * v_head
    out += out_offset + batch * out_batch + head * out_head

    query = top + tl.arange(0, M)
    if mask is not None and not is_inlined(mask):
        mask += mask_offset + batch * mask_batch + head * mask_head
        if not KEY_MASK:
            mask += tl.minimum(query, queries - 1).to(tl.int64)[:, None] * mask_row
    if TMA:
        k_blocks = tl.make_tensor_descriptor(k, [keys, HEAD_SIZE], [k_row, 1], [N, HEAD_BLOCK])
        v_blocks = tl.make_tensor_descriptor(v, [keys, VALUE_SIZE], [v_row, 1], [N, VALUE_BLOCK])
    q_block = _load_rows(q, top, queries, q_row, M, HEAD_SIZE, HEAD_BLOCK, False)

    # The peak is subtracted before the change to base 2, which would turn a mask of finfo.min into -inf.
    # A positive scale keeps the scores' order, so without an added mask it can wait until then too.
    LATE_SCALE: tl.constexpr = SCALE > 1e-30 and not ADDITIVE and FILL == 0
    TO_BASE_2: tl.constexpr = SCALE * LOG2_E if LATE_SCALE else LOG2_E
    peak = tl.full((M,), HIDDEN, tl.float32)
    weight_sum = tl.zeros((M,), tl.float32)
    total = tl.zeros((M, VALUE_BLOCK), tl.float32)
    scale, high_sum, high = weight_sum, weight_sum, total
    end = tl.minimum(keys, top + M) if CAUSAL else keys
    seen_by_all = tl.minimum(keys, top + 1) if CAUSAL else keys
    begin = tl.maximum(top - WINDOW + 1, 0) // N * N if WINDOW > 0 else 0
    for start in range(begin, end, N):
        start = tl.multiple_of(start, N)
        key = start + tl.arange(0, N)
        if SLICE > 0:
            q_rows, k_rows = q + query.to(tl.int64)[:, None] * q_row, k + key.to(tl.int64)[:, None] * k_row
            scores = sliced_scores(q_rows, query[:, None] < queries, k_rows, key[:, None] < keys, HEAD_SIZE, SLICE)
        else:
            if TMA:
                k_block = k_blocks.load([start, 0])
            else:
                k_block = _load_rows(k, start, keys, k_row, N, HEAD_SIZE, HEAD_BLOCK, WHOLE_BLOCKS)
            scores = multiply(q_block, k_block.T, tl.zeros((M, N), tl.float32), PRECISION)
        if not LATE_SCALE:
            scores *= SCALE
        if mask is not None:
            if is_inlined(mask):
                at = batch, head, query[:, None], key[None, :]
                inside = at[2] < queries, at[3] < keys
                entries = mask.function((), at, inside, mask.arguments)
            elif KEY_MASK:
                entries = tl.load(mask + key.to(tl.int64) * mask_column, key < keys, 0)[None, :]
            else:
                entries = tl.load(mask + key.to(tl.int64)[None, :] * mask_column, key[None, :] < keys, 0)
            if not ADDITIVE:
                scores = tl.where(entries != 0, scores, HIDDEN if FILL == 0 else FILL)
            elif FILL == 0:
                scores += entries.to(tl.float32)
            else:
                filled = entries.to(tl.float32) == (HIDDEN if FILL == HIDDEN else -HIDDEN)
                scores = tl.where(filled, FILL, scores + entries.to(tl.float32))
        if (CAUSAL or not WHOLE_BLOCKS) and start + N > seen_by_all:
            last = tl.minimum(query, keys - 1)[:, None] if CAUSAL else keys - 1
            scores = tl.where(key[None, :] <= last, scores, HIDDEN)
        if WINDOW > 0 and start < top + M - WINDOW:
            scores = tl.where(key[None, :] > query[:, None] - WINDOW, scores, HIDDEN)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == HIDDEN, 0.0, new_peak)  # until a key is visible, -inf - -inf would be NaN
        if LATE_SCALE and q_block.dtype != tl.float32:
            # One multiply-add, whose rounded offset scales a whole row alike. That rounding has to stay small, so a row
            # whose peak is beyond 2**20 is scaled less, which still gives the lower scores no weight.
            rate = tl.minimum(TO_BASE_2, 1048576.0 / tl.maximum(tl.abs(shift), 1.0))
            weights = tl.exp2(tl.fma(scores, rate[:, None], (shift * -rate)[:, None]))
        else:
            weights = tl.exp2((scores - shift[:, None]) * TO_BASE_2)
        decay = tl.exp2((peak - shift) * TO_BASE_2)
        peak = new_peak
        weight_sum = weight_sum * decay + tl.sum(weights, 1)
        if TMA:
            v_block = v_blocks.load([start, 0])
        else:
            v_block = _load_rows(v, start, keys, v_row, N, VALUE_SIZE, VALUE_BLOCK, WHOLE_BLOCKS)
        total = multiply(weights.to(v_block.dtype), v_block, total * decay[:, None], PRECISION)
        if CARRY:
            scale, high_sum, high, weight_sum, total = carry_attention(
                start, N, scale * decay, high_sum, high, weight_sum, total
            )

    if CARRY:
        weight_sum, total = high_sum * scale + weight_sum, high * scale[:, None] + total
    if EMPTY_IS_ZERO:
        weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    total *= (1 / weight_sum)[:, None]
    column = tl.arange(0, VALUE_BLOCK)[None, :]
    inside = (query[:, None] < queries) & (column < VALUE_SIZE)
    tl.store(out + query.to(tl.int64)[:, None] * out_row + column, total.to(out.dtype.element_ty), inside)


@triton.jit
def _load_rows(
    base, first, count, stride, ROWS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, WHOLE: tl.constexpr
):
    """A block of a [count, WIDTH] matrix, with zeros past its edges."""
    row = tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    places = base + tl.cast(first, tl.int64) * stride + (row.to(tl.int64) * stride + column)
    if WHOLE and WIDTH == COLUMNS:
        block = tl.load(places)
    else:
        block = tl.load(places, (row < count - first) & (column < WIDTH), 0.0)
    return block
