# mypy: ignore-errors
"""Convolution as an implicit GEMM, which does im2col as it loads. A row is a pixel of the result."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.matmul import matmul
from anychip.kernels.triton.sources.products import multiply
from anychip.kernels.triton.sources.tiles import corner, finish, gather, share, within


@triton.jit
def convolution(
    x, row_scales, weight, scales, bias, residual, out, parts, batch, height, width, out_height, out_width,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, GROUPS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    JOINED: tl.constexpr, POINTWISE: tl.constexpr, ACTIVATION: tl.constexpr, ORDER: tl.constexpr,
    PRECISION: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SPLIT: tl.constexpr,
    RESIDENT: tl.constexpr,
):  # fmt: skip
    """CHANNELS and OUTPUTS are those of one of the GROUPS, each of which is JOINED groups of the model's.

    DOWN and ACROSS are taps, stride, dilation and padding. With `scales`, the weights are int8 codes. With
    `row_scales`, which has one for each image, so are the inputs. If it is POINTWISE, that has one for each pixel.
    """
    rows = batch * out_height * out_width
    if POINTWISE:
        matmul(
            x, row_scales, weight, scales, bias, residual, out, parts, rows,
            CHANNELS, OUTPUTS, ACTIVATION, ORDER, False, None if scales is None else "int8", PRECISION,
            M, N, K, SPLIT, RESIDENT, 0, 0,
        )  # fmt: skip
    else:
        _gathering(
            x, row_scales, weight, scales, bias, residual, out, parts, rows, height, width, out_height, out_width,
            CHANNELS, OUTPUTS, GROUPS, DOWN, ACROSS, JOINED, ACTIVATION, ORDER, PRECISION, M, N, K, SPLIT,
        )  # fmt: skip


@triton.jit
def _gathering(
    x, row_scales, weight, scales, bias, residual, out, parts, rows, height, width, out_height, out_width,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, GROUPS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    JOINED: tl.constexpr, ACTIVATION: tl.constexpr, ORDER: tl.constexpr, PRECISION: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    PIXEL: tl.constexpr = GROUPS * CHANNELS
    group = tl.program_id(0) // SPLIT % GROUPS
    top, left = corner(tl.program_id(0) // SPLIT // GROUPS, rows, OUTPUTS, M, N)
    row = tl.minimum(top + tl.arange(0, M), rows - 1)[:, None]
    first_line = row // out_width % out_height * DOWN[1] - DOWN[3]
    first_column = row % out_width * ACROSS[1] - ACROSS[3]
    image = (row // (out_width * out_height)).to(tl.int64)
    x += ((image * height + first_line) * width + first_column) * PIXEL + group * CHANNELS
    column = left + tl.arange(0, N)[:, None]
    weight += (group * OUTPUTS + column).to(tl.int64) * (DOWN[0] * ACROSS[0] * CHANNELS // JOINED)

    total = _sums(
        x, weight, first_line, first_column, column, height, width, None,
        CHANNELS, OUTPUTS, GROUPS, JOINED, DOWN, ACROSS, PRECISION, N, K, SPLIT,
    )  # fmt: skip
    if JOINED > 1:  # noqa: SIM102, since this one is decided when the kernel is compiled
        if tl.max((total != total).to(tl.int32)) > 0:  # perhaps from another group's infinity, times one of the zeros
            for member in range(JOINED):
                own = _sums(
                    x, weight, first_line, first_column, column, height, width, member,
                    CHANNELS, OUTPUTS, GROUPS, JOINED, DOWN, ACROSS, PRECISION, N, K, SPLIT,
                )  # fmt: skip
                total = tl.where(member == column.T // (OUTPUTS // JOINED), own, total)

    sums, top = gather(total.to(tl.float32), parts, top, SPLIT)
    if scales is not None:
        sums *= tl.load(scales + column.T, column.T < OUTPUTS)
    if row_scales is not None:
        pixel = top + tl.arange(0, sums.shape[0])[:, None]
        sums *= tl.load(row_scales + pixel // (out_width * out_height), pixel < rows)
    finish(sums, bias, residual, out, top, left, rows, OUTPUTS, GROUPS * OUTPUTS, ACTIVATION, ORDER, group * OUTPUTS)


@triton.jit
def _sums(
    x, weight, first_line, first_column, column, height, width, only,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, GROUPS: tl.constexpr, JOINED: tl.constexpr, DOWN: tl.constexpr,
    ACROSS: tl.constexpr, PRECISION: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """With `only`, the channels of the other joined groups are read as zeros."""
    DEPTH: tl.constexpr = DOWN[0] * ACROSS[0] * CHANNELS
    OWN: tl.constexpr = CHANNELS // JOINED
    total = tl.zeros((x.shape[0], N), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    first, end = share((DEPTH + K - 1) // K, SPLIT)
    for step in tl.range(first, end, num_stages=None if only is None else 1):
        depth = step * K + tl.arange(0, K)[None, :]
        tap = step // (CHANNELS // K) if CHANNELS % K == 0 else depth // CHANNELS
        down, across, channel = tap // ACROSS[0] * DOWN[2], tap % ACROSS[0] * ACROSS[2], depth - tap * CHANNELS
        inside = ((first_line + down).to(tl.uint32) < height) & ((first_column + across).to(tl.uint32) < width)
        exists = within(column, OUTPUTS, N) & within(depth, DEPTH, K)
        if only is not None:
            inside &= channel // OWN == only
        if JOINED > 1:
            exists &= channel // OWN == column // (OUTPUTS // JOINED)
        place = x + ((tl.cast(down, tl.int64) * width + across) * (GROUPS * CHANNELS) + channel)
        a = tl.load(place, inside & within(depth, DEPTH, K), 0.0)
        b = tl.load(weight + (depth if JOINED == 1 else tap * OWN + depth % OWN), exists, 0.0)
        if a.dtype == tl.int8:
            total = tl.dot(a, b.T, total, out_dtype=tl.int32)
        else:
            total = multiply(a, b.to(a.dtype).T, total, PRECISION)
    return total
