# mypy: ignore-errors
"""A linear layer whose weights are unpacked in registers, in tiles of M rows and N sums, K inputs at a time.

The weights are the product's left side, which is the one that tensor cores take from registers.
"""

import triton
import triton.language as tl

from anychip.kernels.triton.sources import machine
from anychip.kernels.triton.sources.tiles import corner, finish, gather, share, weight_rows, within


@triton.jit
def packed_matmul(
    x, weight, scales, zeros, bias, residual, out, parts, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, ORDER: tl.constexpr,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TOGETHER: tl.constexpr, PRECISION: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SPLIT: tl.constexpr, STAGES: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """A group's size and K are multiples of RUN. TOGETHER is how many 4-bit codes are unpacked at once, if several."""
    GATED: tl.constexpr = ORDER == "gated"
    CODES: tl.constexpr = 2 if ELEMENT == "int4" or ELEMENT == "fp4" else 1  # in a byte
    top, left = corner(tl.program_id(0) // SPLIT, rows, OUTPUTS, M, N // 2 if GATED else N)
    row = top + tl.arange(0, M)[:, None]
    output, exists = weight_rows(left, OUTPUTS, N, GATED)
    output = tl.where(exists, output, 0).to(tl.int64)[:, None]
    WIDTH: tl.constexpr = INPUTS // CODES
    if TMA:  # otherwise Triton brings the codes four bytes at a time, to suit the way that they are read
        x_blocks = tl.make_tensor_descriptor(x, [rows, INPUTS], [INPUTS, 1], [M, K])
        if GATED:
            weight_blocks = tl.make_tensor_descriptor(
                weight, [2, OUTPUTS, WIDTH], [OUTPUTS * WIDTH, WIDTH, 1], [2, N // 2, K // CODES]
            )
        else:
            weight_blocks = tl.make_tensor_descriptor(weight, [OUTPUTS, WIDTH], [WIDTH, 1], [N, K // CODES])
        if SPLIT > 1:
            parts += (tl.num_programs(0) + 1) * 64  # past the descriptors, which are in the same buffer
    total = tl.zeros((N, M), tl.float32)
    first, end = share((INPUTS + K - 1) // K, SPLIT)
    for step in tl.range(first, end, num_stages=STAGES):
        if TMA:
            a, byte = x_blocks.load([top, step * K]), step * (K // CODES)
            codes = weight_blocks.load([0, left, byte] if GATED else [left, byte]).reshape(N, K // CODES)
        else:
            depth, place = step * K + tl.arange(0, K)[None, :], step * (K // CODES) + tl.arange(0, K // CODES)[None, :]
            a = tl.load(x + row.to(tl.int64) * INPUTS + depth, (row < rows) & within(depth, INPUTS, K), 0)
            codes = tl.load(weight + output * WIDTH + place, within(place, WIDTH, K // CODES), 0)
        numbers = unpacked(codes, scales, zeros, output, step, a.dtype, INPUTS, ELEMENT, GROUP, RUN, TOGETHER, K)
        total = tl.dot(numbers, a.T, total, input_precision=PRECISION)
    if GROUP == 0:
        total *= tl.load(scales + output)
    sums, top = gather(total.T, parts, top, SPLIT)
    finish(sums, bias, residual, out, top, left, rows, OUTPUTS, OUTPUTS, ACTIVATION, ORDER)


@triton.jit
def unpacked(
    codes, scales, zeros, output, step, DTYPE: tl.constexpr,
    INPUTS: tl.constexpr, ELEMENT: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TOGETHER: tl.constexpr,
    K: tl.constexpr,
):  # fmt: skip
    """The weights of one step, in the rows `output`. A scale for a whole row is left out."""
    N: tl.constexpr = codes.shape[0]
    if GROUP > 0:
        scale = _by_run(scales, output, step, INPUTS, GROUP, RUN, K)
        zero = tl.zeros((1, 1, 1), tl.int8)
        if zeros is not None:
            zero = _by_run(zeros, output, step, INPUTS, GROUP, RUN, K)
    if TOGETHER:
        runs = codes.reshape(N, K // RUN, RUN // 2)
        if ELEMENT == "fp4":
            low, high = machine.unpack_fp4_pair(runs, scale.to(DTYPE), TOGETHER == 8)
        else:
            low, high = machine.unpack_pair(runs, zero, scale.to(DTYPE), TOGETHER == 8)
        numbers = tl.join(low, high).reshape(N, K)
    elif GROUP > 0:
        runs = _numbers(codes, ELEMENT, tl.float32).reshape(N, K // RUN, RUN)
        numbers = ((runs - zero.to(tl.float32)) * scale.to(tl.float32)).reshape(N, K).to(DTYPE)
    else:
        numbers = _numbers(codes, ELEMENT, DTYPE)
    return numbers


@triton.jit
def _numbers(codes, ELEMENT: tl.constexpr, DTYPE: tl.constexpr):
    if ELEMENT == "fp8":  # an f16 with the same bits is 256 times smaller, which needs no fp8 hardware
        bits = (codes.to(tl.int16) << 7) & -0x4001
        numbers = (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256).to(DTYPE)
    elif ELEMENT == "fp4":  # and here 16,384 times
        both = tl.interleave(codes, codes >> 4).to(tl.int16)
        bits = ((both & 7) << 9) | ((both & 8) << 12)
        numbers = (bits.to(tl.int16).to(tl.float16, bitcast=True) * 16384).to(DTYPE)
    elif ELEMENT == "int4":
        numbers = tl.interleave((codes << 4) >> 4, codes >> 4).to(DTYPE)
    elif tl.float16 == DTYPE:  # a conversion is slow, so the code becomes the last bits of a float that counts in ones
        numbers = (codes.to(tl.uint8, bitcast=True).to(tl.int16) ^ 0x6480).to(DTYPE, bitcast=True) - 1152
    else:
        numbers = codes.to(DTYPE)
    return numbers


@triton.jit
def _by_run(table, output, step, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, K: tl.constexpr):
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    group = (step * (K // RUN) + tl.arange(0, K // RUN)[None, :]) // (GROUP // RUN)
    return tl.load(table + output * GROUPS + group, (group < GROUPS) | (INPUTS % K == 0), 0)[:, :, None]
