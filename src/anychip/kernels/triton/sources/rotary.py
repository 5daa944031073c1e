# mypy: ignore-errors
"""Rotary embedding, read in place from a projection. A program has M rows of one head."""

import triton
import triton.language as tl


@triton.jit
def rotary(
    x, cos, sin, weight, out, rows,
    x_offset, x_batch, x_head, x_row,
    cos_offset, cos_batch, cos_head, cos_row,
    sin_offset, sin_batch, sin_head, sin_row,
    HEADS: tl.constexpr, HALF: tl.constexpr, M: tl.constexpr, N: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    blocks, head = (rows + M - 1) // M, (tl.program_id(0) % HEADS).to(tl.int64)
    batch = (tl.program_id(0) // HEADS // blocks).to(tl.int64)
    row = (tl.program_id(0) // HEADS % blocks * M + tl.arange(0, M)[:, None]).to(tl.int64)
    column = tl.arange(0, N)[None, :]
    inside = (row < rows) & (column < HALF)
    first, second = _halves(x + x_offset + batch * x_batch + head * x_head + row * x_row + column, inside, HALF)
    cosines = _halves(cos + cos_offset + batch * cos_batch + head * cos_head + row * cos_row + column, inside, HALF)
    sines = _halves(sin + sin_offset + batch * sin_batch + head * sin_head + row * sin_row + column, inside, HALF)
    if weight is not None:
        squares = tl.where(inside, first * first + second * second, 0.0)
        factor = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / (2 * HALF) + EPSILON)
        gains = _halves(weight + column, column < HALF, HALF)
        first, second = first * factor * gains[0], second * factor * gains[1]
    out += ((batch * HEADS + head) * rows + row) * (2 * HALF) + column
    tl.store(out, (first * cosines[0] - second * sines[0]).to(out.dtype.element_ty), inside)
    tl.store(out + HALF, (second * cosines[1] + first * sines[1]).to(out.dtype.element_ty), inside)


@triton.jit
def _halves(places, inside, HALF: tl.constexpr):
    return tl.load(places, inside).to(tl.float32), tl.load(places + HALF, inside).to(tl.float32)
