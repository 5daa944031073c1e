# mypy: ignore-errors
"""A grouped GEMM on sorted pairs, in tiles of M pairs of one expert and N sums, K inputs at a time.

An expert's tiles start at the number `earlier pairs // M + expert`, which leaves room for its last, partial tile.
The weights are the product's left side, so that M may be small, and codes are unpacked in registers.
"""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.gates import gated, weight_row
from anychip.kernels.triton.sources.packed_matmul import unpacked
from anychip.kernels.triton.sources.products import multiply
from anychip.kernels.triton.sources.tiles import within


@triton.jit
def grouped_matmul(
    x, weight, scales, zeros, bias, order, groups, out,
    EXPERTS: tl.constexpr, SHARING: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GATE: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TOGETHER: tl.constexpr, PRECISION: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STAGES: tl.constexpr, TMA: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """SHARING neighbouring pairs have one row of `x`. BLOCK covers the experts."""
    SUMS: tl.constexpr = OUTPUTS if GATE is None else 2 * OUTPUTS
    ACROSS: tl.constexpr = (SUMS + N - 1) // N
    CODES: tl.constexpr = 2 if ELEMENT == "int4" or ELEMENT == "fp4" else 1  # in an element of `weight`
    WIDTH: tl.constexpr = INPUTS // CODES
    tile, left, each = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * N, tl.arange(0, BLOCK)
    ends = tl.load(groups + each, each < EXPERTS, 0)
    passed = (each < EXPERTS) & (ends // M + each < tile)
    expert, first = tl.sum(passed.to(tl.int32)), tl.max(tl.where(passed, ends, 0))
    top, end = first + (tile - first // M - expert) * M, tl.sum(tl.where(each == expert, ends, 0))
    if top < end:
        place = top + tl.arange(0, M)
        pair = tl.load(order + tl.minimum(place, end - 1)).to(tl.int64)[:, None]
        output = weight_row(expert, left + tl.arange(0, N), OUTPUTS, GATE)[:, None]
        if TMA:
            blocks = tl.make_tensor_descriptor(weight, [EXPERTS * SUMS, WIDTH], [WIDTH, 1], [N, K // CODES])
        rows = x + pair // SHARING * INPUTS
        total = tl.zeros((N, M), tl.float32)
        for step in tl.range(0, (INPUTS + K - 1) // K, num_stages=STAGES):
            depth, column = step * K + tl.arange(0, K)[None, :], step * (K // CODES) + tl.arange(0, K // CODES)[None, :]
            a = tl.load(rows + depth, (place < end)[:, None] & within(depth, INPUTS, K), 0.0)
            if TMA:
                b = blocks.load([expert * SUMS + left, step * (K // CODES)])
            else:
                b = tl.load(weight + output * WIDTH + column, within(column, WIDTH, K // CODES), 0)
            if ELEMENT is not None:
                b = unpacked(b, scales, zeros, output, step, a.dtype, INPUTS, ELEMENT, GROUP, RUN, TOGETHER, K)
            total = multiply(b, a.T, total, PRECISION)
        if ELEMENT is not None and GROUP == 0:
            total *= tl.load(scales + output)
        if bias is not None:
            total += tl.load(bias + output).to(tl.float32)
        result = total.T
        if GATE is not None:
            result, left = gated(result, ACTIVATION, LIMIT, SHIFT, out.dtype.element_ty != tl.float32), left // 2
        at = tl.multiple_of(left, result.shape[1]) + tl.arange(0, result.shape[1])[None, :]
        tl.store(out + pair * OUTPUTS + at, result.to(out.dtype.element_ty), (place < end)[:, None] & (at < OUTPUTS))
