# mypy: ignore-errors
"""The GEMM `x @ weight.T` with its epilogue and split-K, in tiles of M rows and N sums, K inputs at a time.

With `scales`, both sides are codes of ELEMENT. With a SEGMENT, the sums carry after that many steps.
"""

import triton
import triton.language as tl

from anychip.kernels.triton.sources import machine
from anychip.kernels.triton.sources.inlined import is_inlined
from anychip.kernels.triton.sources.products import multiply
from anychip.kernels.triton.sources.sums import carry
from anychip.kernels.triton.sources.tiles import (
    corner,
    finish,
    gather,
    halves,
    prefetch_rows,
    share,
    weight_rows,
    within,
)


@triton.jit
def matmul(
    x, row_scales, weight, scales, bias, residual, out, parts, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, ORDER: tl.constexpr,
    TRANSPOSED: tl.constexpr, ELEMENT: tl.constexpr, PRECISION: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SPLIT: tl.constexpr, RESIDENT: tl.constexpr,
    SEGMENT: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    if AHEAD > 0:
        prefetch_rows(weight, INPUTS, K, AHEAD, OUTPUTS, N, ORDER == "gated", SPLIT)
        machine.wait_for_previous()
    if RESIDENT > 0:
        _persistent(
            x, row_scales, weight, scales, bias, residual, out, rows,
            INPUTS, OUTPUTS, ACTIVATION, ORDER, TRANSPOSED, ELEMENT, PRECISION, M, N, K, RESIDENT,
        )  # fmt: skip
    else:
        GATED: tl.constexpr = ORDER == "gated"
        top, left = corner(tl.program_id(0) // SPLIT, rows, OUTPUTS, M, N // 2 if GATED else N)
        row = top + tl.arange(0, M)[:, None]
        column, exists = weight_rows(left, OUTPUTS, N, GATED)
        if not is_inlined(x):
            x += row.to(tl.int64) * INPUTS
        weight += column[:, None].to(tl.int64) * (1 if TRANSPOSED else INPUTS)
        total = tl.zeros((M, N), tl.int32 if ELEMENT == "int8" else tl.float32)
        high = total
        first, end = share((INPUTS + K - 1) // K, SPLIT)
        for step in range(first, end):
            depth = step * K + tl.arange(0, K)[None, :]
            inside = row < rows, within(depth, INPUTS, K)
            if is_inlined(x):
                a = tl.where(inside[1], x.function((), (row, depth), inside, x.arguments), 0.0).to(x.dtype.element_ty)
            else:
                a = tl.load(x + depth, inside[0] & inside[1], 0.0)
            place = weight + depth.to(tl.int64) * OUTPUTS if TRANSPOSED else weight + depth
            b = tl.load(place, exists[:, None] & within(depth, INPUTS, K), 0.0)
            total = _multiply(a, b.T, total, out, ELEMENT, PRECISION)
            if SEGMENT > 0:  # noqa: SIM102, since this one is decided when the kernel is compiled
                if step % SEGMENT == SEGMENT - 1:
                    high, total = carry(high, total)
        if SEGMENT > 0:
            total += high
        sums, top = gather(total.to(tl.float32), parts, top, SPLIT)
        sums = _scale(sums, row_scales, scales, top, left, rows, OUTPUTS, N, GATED)
        finish(sums, bias, residual, out, top, left, rows, OUTPUTS, OUTPUTS, ACTIVATION, ORDER)


@triton.jit
def _persistent(
    x, row_scales, weight, scales, bias, residual, out, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, ORDER: tl.constexpr,
    TRANSPOSED: tl.constexpr, ELEMENT: tl.constexpr, PRECISION: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, RESIDENT: tl.constexpr,
):  # fmt: skip
    """RESIDENT programs on each processor, so that the microseconds spent building TMA descriptors are spent once."""
    GATED: tl.constexpr = ORDER == "gated"
    WIDTH: tl.constexpr = N // 2 if GATED else N
    x_blocks = tl.make_tensor_descriptor(x, [rows, INPUTS], [INPUTS, 1], [M, K])
    if GATED:
        weight_blocks = tl.make_tensor_descriptor(
            weight, [2, OUTPUTS, INPUTS], [OUTPUTS * INPUTS, INPUTS, 1], [2, WIDTH, K]
        )
    elif TRANSPOSED:
        weight_blocks = tl.make_tensor_descriptor(weight, [INPUTS, OUTPUTS], [OUTPUTS, 1], [K, N])
    else:
        weight_blocks = tl.make_tensor_descriptor(weight, [OUTPUTS, INPUTS], [INPUTS, 1], [N, K])
    tiles = (rows + M - 1) // M * ((OUTPUTS + WIDTH - 1) // WIDTH)
    workers = machine.workers(RESIDENT)
    first = tl.where(tl.program_id(0) < workers, tl.program_id(0), tiles)
    finishing = first  # a counter of its own lets the pipeliner load the next tile while this one is stored
    for tile in tl.range(first, tiles, workers, flatten=True):
        top, left = corner(tile, rows, OUTPUTS, M, WIDTH)
        total = tl.zeros((M, N), tl.int32 if ELEMENT == "int8" else tl.float32)
        for step in range(0, (INPUTS + K - 1) // K):
            a = x_blocks.load([top, step * K])
            if GATED:
                b = weight_blocks.load([0, left, step * K]).reshape(N, K).T
            else:
                b = weight_blocks.load([step * K, left]) if TRANSPOSED else weight_blocks.load([left, step * K]).T
            total = _multiply(a, b, total, out, ELEMENT, PRECISION)

        top, left = corner(finishing, rows, OUTPUTS, M, WIDTH)
        finishing += workers
        sums = _scale(total.to(tl.float32), row_scales, scales, top, left, rows, OUTPUTS, N, GATED)
        if GATED or N <= 64:
            finish(sums, bias, residual, out, top, left, rows, OUTPUTS, OUTPUTS, ACTIVATION, ORDER)
        else:  # in halves, the epilogue needs fewer registers
            near, far = halves(sums)
            finish(near, bias, residual, out, top, left, rows, OUTPUTS, OUTPUTS, ACTIVATION, ORDER)
            finish(far, bias, residual, out, top, left + N // 2, rows, OUTPUTS, OUTPUTS, ACTIVATION, ORDER)


@triton.jit
def _multiply(a, b, total, out, ELEMENT: tl.constexpr, PRECISION: tl.constexpr):
    if ELEMENT == "int8":
        total = tl.dot(a, b, total, out_dtype=tl.int32)
    elif ELEMENT == "fp8" and out.dtype.element_ty == tl.float32:  # Hopper sums fp8 products with only 14 bits
        total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    elif ELEMENT == "fp8":  # which is enough for a narrow result, if each step's sum is added in f32
        total = tl.dot(a, b, total, max_num_imprecise_acc=a.shape[1])
    else:
        total = multiply(a, b, total, PRECISION)
    return total


@triton.jit
def _scale(sums, row_scales, scales, top, left, rows, OUTPUTS: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr):
    if scales is not None:
        row = top + tl.arange(0, sums.shape[0])
        column, exists = weight_rows(left, OUTPUTS, N, GATED)
        sums *= tl.load(scales + column, exists)[None, :]
        sums *= tl.load(row_scales + row, row < rows)[:, None]
    return sums
