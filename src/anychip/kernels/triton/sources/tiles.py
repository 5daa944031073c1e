# mypy: ignore-errors
"""What the GEMM kernels share: the order of tiles, split-K, and the epilogue."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources import machine
from anychip.kernels.triton.sources.inlined import is_inlined


@triton.jit
def within(index, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """`index < COUNT`, at no cost when the blocks leave no tail."""
    return (index < COUNT) | (COUNT % BLOCK == 0)


@triton.jit
def corner(tile, rows, OUTPUTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    BAND: tl.constexpr = 8  # rows of tiles that are walked together, so that their operands stay in the L2 cache
    ACROSS: tl.constexpr = (OUTPUTS + N - 1) // N
    band_top = tile // (BAND * ACROSS) * BAND
    height = tl.minimum((rows + M - 1) // M - band_top, BAND)
    place = tile % (BAND * ACROSS)
    return (band_top + place % height) * M, place // height * N


@triton.jit
def share(STEPS: tl.constexpr, SPLIT: tl.constexpr):
    """The steps of a tile's sum that are this program's. SPLIT neighbouring programs have one tile."""
    if SPLIT == 1:
        first, end = 0, STEPS
    else:
        part = tl.program_id(0) % SPLIT
        first, end = part * STEPS // SPLIT, (part + 1) * STEPS // SPLIT
    return first, end


@triton.jit
def gather(total, parts, top, SPLIT: tl.constexpr):
    """Add up the programs' sums, always in the same order. Each gets some of the rows, and where those begin."""
    if SPLIT > 1:
        M: tl.constexpr = total.shape[0]
        N: tl.constexpr = total.shape[1]
        ROWS: tl.constexpr = M // SPLIT
        part, column = tl.program_id(0) % SPLIT, tl.arange(0, N)[None, :]
        parts += tl.program_id(0).to(tl.int64) * (M * N)
        tl.store(parts + tl.arange(0, M)[:, None] * N + column, total)
        machine.wait_for_cluster()
        mine = parts + part * (ROWS - M) * N + tl.arange(0, ROWS)[:, None] * N + column
        sums = tl.load(mine, cache_modifier=".cg")
        for other in tl.static_range(1, SPLIT):
            sums += tl.load(mine + other * (M * N), cache_modifier=".cg")
        top += part * ROWS
    else:
        sums = total
    return sums, top


@triton.jit
def weight_rows(left, OUTPUTS: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr):
    """For a tile's N sums. A gated tile has half as many outputs: first their gates, and then what those multiply."""
    WIDTH: tl.constexpr = N // 2 if GATED else N
    column = tl.arange(0, N)
    return left + column % WIDTH + column // WIDTH * OUTPUTS, within(left + column % WIDTH, OUTPUTS, WIDTH)


@triton.jit
def prefetch_rows(
    matrix, WIDTH: tl.constexpr, STEP: tl.constexpr, AHEAD: tl.constexpr,
    OUTPUTS: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """Prefetch a program's first AHEAD steps of a matrix, whose rows have WIDTH elements. A thread takes a row.

    It is for a product with one row of tiles, and may come before the previous kernel has ended.
    """
    BYTES: tl.constexpr = matrix.dtype.element_ty.primitive_bitwidth // 8
    if WIDTH * BYTES % 16 == 0:
        ACROSS: tl.constexpr = N // 2 if GATED else N
        first, end = share((WIDTH + STEP - 1) // STEP, SPLIT)
        start = first * (STEP * BYTES) // 16 * 16
        count = (tl.minimum(tl.minimum(end, first + AHEAD) * STEP, WIDTH) * BYTES - start + 15) // 16 * 16
        output = tl.program_id(0) // SPLIT * ACROSS + machine.thread() % ACROSS
        row = (output + machine.thread() // ACROSS * OUTPUTS).to(tl.int64)
        machine.prefetch(matrix + row * WIDTH + start // BYTES, count, (machine.thread() < N) & (output < OUTPUTS))


@triton.jit
def halves(total):
    return total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def finish(
    total, bias, residual, out, top, left, rows,
    OUTPUTS: tl.constexpr, STRIDE: tl.constexpr, ACTIVATION: tl.constexpr, ORDER: tl.constexpr, first=0,
):  # fmt: skip
    """A tile of the OUTPUTS columns from `first` on. ORDER may also be "gated"."""
    if ORDER == "gated":
        result, factor = halves(total)
    else:
        result, factor = total, None
    row = top + tl.arange(0, result.shape[0])[:, None]
    column = left + tl.arange(0, result.shape[1])[None, :]
    at, inside = (row, first + column), (row < rows, column < OUTPUTS)
    place = row.to(tl.int64) * STRIDE + (first + column)
    conclude(result, factor, bias, residual, out, place, at, inside, OUTPUTS, ACTIVATION, ORDER)


@triton.jit
def conclude(
    result, factor, bias, residual, out, place, at, inside,
    OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, ORDER: tl.constexpr,
):  # fmt: skip
    """The epilogue of some sums. ORDER is "residual first", or else the residual follows the activation."""
    if bias is not None:
        result += tl.load(bias + at[1], inside[1]).to(tl.float32)
        if factor is not None:
            factor += tl.load(bias + OUTPUTS + at[1], inside[1]).to(tl.float32)
    if residual is not None and ORDER == "residual first":
        result += tl.load(residual + place, inside[0] & inside[1]).to(tl.float32)
    result = activate(result, ACTIVATION, out.dtype.element_ty != tl.float32)
    if factor is not None:
        result *= factor
    if residual is not None and ORDER != "residual first":
        result += tl.load(residual + place, inside[0] & inside[1]).to(tl.float32)
    if is_inlined(out):
        out.function((result.to(out.dtype.element_ty),), at, inside, out.arguments)
    else:
        tl.store(out + place, result.to(out.dtype.element_ty), inside[0] & inside[1])


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, NARROW: tl.constexpr):
    """A NARROW result has 16 bits. Comparisons stand in for maximum and minimum, which would swallow NaN."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu6":
        x = _clamp(x)
    elif ACTIVATION == "hardswish":
        x *= _clamp(x + 3) * (1 / 6)
    elif ACTIVATION == "gelu" and NARROW:
        # The logarithm of the normal distribution's tail, fitted to 2e-5 of its value. It takes a third of erf's time.
        a = tl.abs(x)
        high = tl.fma(a, tl.fma(a, tl.fma(a, -1.0901026e-6, 4.8447988e-5), -8.4121407e-4), 8.2155772e-3)
        tail = tl.exp2(tl.fma(a, tl.fma(a, tl.fma(a, tl.fma(a, high, -0.053486656), -0.45881535), -1.151156), -1.0))
        x *= tl.where(x < 0, tail, 1 - tail)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x *= _sigmoid(x + 0.044715 * x * x * x, 1.5957691216057308, NARROW)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    elif ACTIVATION == "quick_gelu":
        x *= _sigmoid(x, 1.702, NARROW)
    elif ACTIVATION == "silu":
        x *= _sigmoid(x, 1.0, NARROW)
    elif ACTIVATION == "tanh":
        # Near zero the subtraction cancels, so the Taylor series is used there.
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        x = tl.where(square < 0.09, series, 2 * tl.sigmoid(2 * x) - 1)
    return x


@triton.jit
def _sigmoid(x, GAIN: tl.constexpr, NARROW: tl.constexpr):
    denominator = 1 + tl.exp2(x * (-1.4426950408889634 * GAIN))
    if NARROW:  # a division takes several instructions more
        root = tl.rsqrt(denominator)
        result = root * root
    else:
        result = 1 / denominator
    return result


@triton.jit
def _clamp(x):
    return tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))
