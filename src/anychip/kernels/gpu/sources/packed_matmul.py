# mypy: ignore-errors
"""A linear layer with quantized weights, in tiles of M rows and N outputs, K inputs at a time."""

import triton
import triton.language as tl

from anychip.kernels.gpu.sources.matmul import _corner, _finish, _within


@triton.jit
def packed_matmul(
    x, row_scales, weight, scales, zeros, bias, residual, out, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FEW_ROWS: tl.constexpr, FEW_N: tl.constexpr, FEW_K: tl.constexpr,
):  # fmt: skip
    """A group's size and both depths are multiples of RUN. Up to FEW_ROWS rows, narrow tiles stream the weights."""
    if FEW_ROWS > 0 and rows <= FEW_ROWS:
        _tiles(
            x, row_scales, weight, scales, zeros, bias, residual, out, rows,
            INPUTS, OUTPUTS, ACTIVATION, ELEMENT, GROUP, RUN, 16, FEW_N, FEW_K,
        )  # fmt: skip
    else:
        _tiles(
            x, row_scales, weight, scales, zeros, bias, residual, out, rows,
            INPUTS, OUTPUTS, ACTIVATION, ELEMENT, GROUP, RUN, M, N, K,
        )  # fmt: skip


@triton.jit
def _tiles(
    x, row_scales, weight, scales, zeros, bias, residual, out, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """The weights are the product's left side, which tensor cores take from registers, where they are unpacked."""
    down = (rows + M - 1) // M
    ACROSS: tl.constexpr = (OUTPUTS + N - 1) // N
    for tile in range(tl.program_id(0), down * ACROSS, tl.num_programs(0)):
        top, left = _corner(tile, down, ACROSS, M, N)
        row = top + tl.arange(0, M)[:, None]
        output = tl.minimum(left + tl.arange(0, N)[:, None], OUTPUTS - 1).to(tl.int64)
        total = tl.zeros((N, M), tl.int32 if row_scales is not None and ELEMENT == "int8" else tl.float32)
        for first in range(0, INPUTS, K):
            depth = first + tl.arange(0, K)[None, :]
            a = tl.load(x + row.to(tl.int64) * INPUTS + depth, (row < rows) & _within(depth, INPUTS, K), 0)
            codes = _codes(weight, output, first, INPUTS, ELEMENT, K)
            if row_scales is None:
                numbers = _numbers(codes, scales, zeros, output, first, INPUTS, ELEMENT, GROUP, RUN)
                total = tl.dot(numbers.to(a.dtype), a.T, total, input_precision="ieee")
            elif ELEMENT == "int8":
                total = tl.dot(codes, a.T, total, out_dtype=tl.int32)
            else:
                # Hopper sums fp8 products with few digits, so each step's sum is added in f32.
                total += tl.dot(codes.to(tl.float8e4nv, bitcast=True), a.to(tl.float8e4nv, bitcast=True).T)
        scaled = total.to(tl.float32)
        if GROUP == 0:
            scaled *= tl.load(scales + output)
        scaled = scaled.T
        if row_scales is not None:
            scaled *= tl.load(row_scales + row, row < rows)
        _finish(scaled, bias, residual, out, top, left, rows, OUTPUTS, ACTIVATION)


@triton.jit
def _codes(weight, output, first, INPUTS: tl.constexpr, ELEMENT: tl.constexpr, K: tl.constexpr):
    if ELEMENT == "int4":
        place = first // 2 + tl.arange(0, K // 2)[None, :]
        pairs = tl.load(weight + output * (INPUTS // 2) + place, _within(place, INPUTS // 2, K // 2), 0)
        codes = tl.interleave((pairs << 4) >> 4, pairs >> 4)
    else:
        place = first + tl.arange(0, K)[None, :]
        codes = tl.load(weight + output * INPUTS + place, _within(place, INPUTS, K), 0)
    return codes


@triton.jit
def _numbers(
    codes, scales, zeros, output, first,
    INPUTS: tl.constexpr, ELEMENT: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Without groups, the scale is left for the sum."""
    if ELEMENT == "fp8":  # an f16 with the same bits is 256 times smaller, which needs no fp8 hardware
        wide = codes.to(tl.int16) << 7
        numbers = (wide & -0x4001).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        numbers = codes.to(tl.float32)
    if GROUP > 0:
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        RUNS: tl.constexpr = codes.shape[1] // RUN
        place = output * GROUPS + tl.minimum((first + tl.arange(0, RUNS)[None, :] * RUN) // GROUP, GROUPS - 1)
        runs = numbers.reshape(codes.shape[0], RUNS, RUN)
        if zeros is not None:
            runs -= tl.load(zeros + place).to(tl.float32)[:, :, None]
        numbers = (runs * tl.load(scales + place).to(tl.float32)[:, :, None]).reshape(codes.shape)
    return numbers
