# mypy: ignore-errors
"""Round each row of `x * multipliers` to int8 or fp8, with a scale that makes its peak the largest code."""

import triton
import triton.language as tl


@triton.jit
def rounding(
    x, multipliers, out, codes,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ELEMENT: tl.constexpr, LARGEST: tl.constexpr, LEAST_PEAK: tl.constexpr,
):  # fmt: skip
    start = tl.program_id(0).to(tl.int64) * WIDTH
    peaks = tl.zeros((BLOCK,), tl.int32)  # as bits, among which NaN is the greatest
    for first in range(0, WIDTH, BLOCK):
        sizes = tl.abs(_load(x + start, multipliers, first + tl.arange(0, BLOCK), WIDTH))
        peaks = tl.maximum(peaks, sizes.to(tl.int32, bitcast=True))
    scale = scale_for(peaks, LARGEST, LEAST_PEAK)
    tl.store(out + tl.program_id(0), scale)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)
        level = _load(x + start, multipliers, column, WIDTH) / scale
        tl.store(codes + start + column, nearest(level, ELEMENT).to(tl.int8), column < WIDTH)


@triton.jit
def scale_for(peaks, LARGEST: tl.constexpr, LEAST_PEAK: tl.constexpr):
    peak = tl.max(peaks).to(tl.float32, bitcast=True)
    return tl.where(peak < LEAST_PEAK, LEAST_PEAK, peak) / LARGEST


@triton.jit
def _load(row, multipliers, column, WIDTH: tl.constexpr):
    values = tl.load(row + column, column < WIDTH, 0).to(tl.float32)
    if multipliers is not None:
        values *= tl.load(multipliers + column, column < WIDTH, 0)
    return values


@triton.jit
def nearest(level, ELEMENT: tl.constexpr):
    """The code, in the lowest byte. Adding a large number rounds a small one, and leaves it in the lowest bits."""
    if ELEMENT == "int8":
        code = (level + 12582912.0).to(tl.int32, bitcast=True)
    else:
        bits = tl.abs(level).to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        subnormal = (tl.abs(level) + 16384.0).to(tl.int32, bitcast=True)
        code = tl.where(tl.abs(level) < 0.015625, subnormal, normal) | tl.where(level < 0, 0x80, 0)
    return code
