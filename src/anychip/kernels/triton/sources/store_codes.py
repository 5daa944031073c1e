# mypy: ignore-errors
"""Write to a paged KV cache in fp8, by the rules of `core.fp8_cache`. A program has HEADS_BLOCK heads of one token."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.rounding import nearest
from anychip.kernels.triton.sources.store_pages import destination


@triton.jit
def store_codes(
    k, v, positions, starts, table, out,
    k_offset, k_head, k_row, v_offset, v_head, v_row,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, PITCH: tl.constexpr, MIN_PEAK: tl.constexpr,
    KEY_CODES: tl.constexpr, VALUE_CODES: tl.constexpr, HEADS_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = HEADS * PAGE * PITCH
    token, head, page, slot = destination(positions, starts, table, HEADS, PAGE, HEADS_BLOCK)
    column = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (column < WIDTH)
    keys = tl.load(k + k_offset + token * k_row + head * k_head + column, inside, 0.0).to(tl.float32)
    values = tl.load(v + v_offset + token * v_row + head * v_head + column, inside, 0.0).to(tl.float32)
    key_scale, value_scale = _best_scale(keys, KEY_CODES, MIN_PEAK), _best_scale(values, VALUE_CODES, MIN_PEAK)
    out += page * (2 * HALF + 4 * HEADS * PAGE)
    row, padded = head * PAGE + slot, (head < HEADS) & (column < PITCH)
    tl.store(out + row * PITCH + column, nearest(keys / key_scale, "fp8").to(tl.int8), padded)
    tl.store(out + HALF + row * PITCH + column, nearest(values / value_scale, "fp8").to(tl.int8), padded)
    both = key_scale.to(tl.int32, bitcast=True) >> 16 | value_scale.to(tl.int32, bitcast=True)
    tl.store((out + 2 * HALF).to(tl.pointer_type(tl.int32)) + row, both, head < HEADS)


@triton.jit
def _best_scale(rows, CODES: tl.constexpr, MIN_PEAK: tl.constexpr):
    """A column of bf16 values. Errors are added as integers, so that all the threads of a row agree on the least."""
    bits = tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)  # among which NaN is on top
    peak = tl.maximum(bits.to(tl.float32, bitcast=True), MIN_PEAK)
    best, least = peak, tl.full(peak.shape, 0x7FFFFFFF, tl.int32)
    for n in tl.static_range(len(CODES)):
        scale = _rounded(peak / CODES[n], 16)
        levels = rows * (1 / scale)
        errors = (_rounded(levels, 20) - levels) * (8192 / CODES[n])
        error = tl.sum((errors * errors).to(tl.int32), 1, keep_dims=True) if len(CODES) > 1 else least - 1
        best, least = tl.where(error < least, scale, best), tl.minimum(error, least)
    return tl.where(bits < 0x7F800000, best.to(tl.int32, bitcast=True), 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def _rounded(x, DROPPED: tl.constexpr):
    """Without so many of its last bits. Ties round to even."""
    bits = x.to(tl.int32, bitcast=True)
    bits += (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)
    return (bits & -(1 << DROPPED)).to(tl.float32, bitcast=True)
