# mypy: ignore-errors
"""Convolution as an implicit GEMM, which does im2col as it loads. A row is a pixel of the result."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.matmul import matmul
from anychip.kernels.triton.sources.tiles import corner, finish, gather, share, within


@triton.jit
def convolution(
    x, weight, bias, residual, out, parts, batch, height, width, out_height, out_width,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, GROUPS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    POINTWISE: tl.constexpr, ACTIVATION: tl.constexpr, ORDER: tl.constexpr, PRECISION: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SPLIT: tl.constexpr, RESIDENT: tl.constexpr,
):  # fmt: skip
    """CHANNELS and OUTPUTS are one group's. DOWN and ACROSS are taps, stride, dilation and padding."""
    rows = batch * out_height * out_width
    if POINTWISE:
        matmul(
            x, None, weight, None, bias, residual, out, parts, rows,
            CHANNELS, OUTPUTS, ACTIVATION, ORDER, False, None, PRECISION, M, N, K, SPLIT, RESIDENT, 0,
        )  # fmt: skip
    else:
        _gathering(
            x, weight, bias, residual, out, parts, rows, height, width, out_height, out_width,
            CHANNELS, OUTPUTS, GROUPS, DOWN, ACROSS, ACTIVATION, ORDER, PRECISION, M, N, K, SPLIT,
        )  # fmt: skip


@triton.jit
def _gathering(
    x, weight, bias, residual, out, parts, rows, height, width, out_height, out_width,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, GROUPS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    ACTIVATION: tl.constexpr, ORDER: tl.constexpr, PRECISION: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    DEPTH: tl.constexpr = DOWN[0] * ACROSS[0] * CHANNELS
    PIXEL: tl.constexpr = GROUPS * CHANNELS
    group = tl.program_id(0) // SPLIT % GROUPS
    top, left = corner(tl.program_id(0) // SPLIT // GROUPS, rows, OUTPUTS, M, N)
    row = tl.minimum(top + tl.arange(0, M), rows - 1)[:, None]
    first_line = row // out_width % out_height * DOWN[1] - DOWN[3]
    first_column = row % out_width * ACROSS[1] - ACROSS[3]
    image = (row // (out_width * out_height)).to(tl.int64)
    x += ((image * height + first_line) * width + first_column) * PIXEL + group * CHANNELS
    column = left + tl.arange(0, N)[:, None]
    weight += (group * OUTPUTS + column).to(tl.int64) * DEPTH

    total = tl.zeros((M, N), tl.float32)
    first, end = share((DEPTH + K - 1) // K, SPLIT)
    for step in range(first, end):
        depth = step * K + tl.arange(0, K)[None, :]
        tap = step // (CHANNELS // K) if CHANNELS % K == 0 else depth // CHANNELS
        down, across = tap // ACROSS[0] * DOWN[2], tap % ACROSS[0] * ACROSS[2]
        inside = ((first_line + down).to(tl.uint32) < height) & ((first_column + across).to(tl.uint32) < width)
        place = x + ((tl.cast(down, tl.int64) * width + across) * PIXEL + (depth - tap * CHANNELS))
        a = tl.load(place, inside & within(depth, DEPTH, K), 0.0)
        b = tl.load(weight + depth, within(column, OUTPUTS, N) & within(depth, DEPTH, K), 0.0)
        total = tl.dot(a, b.T, total, input_precision=PRECISION)

    sums, top = gather(total, parts, top, SPLIT)
    if bias is not None:
        bias += group * OUTPUTS
    if residual is not None:
        residual += group * OUTPUTS
    finish(sums, bias, residual, out + group * OUTPUTS, top, left, rows, OUTPUTS, GROUPS * OUTPUTS, ACTIVATION, ORDER)
