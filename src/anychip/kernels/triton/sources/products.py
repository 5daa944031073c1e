# mypy: ignore-errors
"""A product of two blocks. On tensor cores, f32 factors are split into narrow pieces whose sum they are."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.sums import INFINITY

TF32_UNIT, BF16_UNIT = tl.constexpr(1 << 13), tl.constexpr(1 << 16)  # their last places, among the bits of an f32
SAFE_TO_ROUND = tl.constexpr(3e38)


@triton.jit
def multiply(a, b, total, PRECISION: tl.constexpr):
    """`total + a @ b`. Tensor cores truncate as they add, so a split product joins `total` outside them."""
    if PRECISION == "tf32x3":
        total += _in_halves(a, b)
    elif PRECISION == "bf16x6":
        total += _in_thirds(a, b)
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def _in_halves(a, b):
    """The tensor cores ignore the low bits of `b`, so its high half needs no copy."""
    a_high = _rounded(a, TF32_UNIT)
    b_low = _plus(b - _cut(b, TF32_UNIT), TF32_UNIT // 2)
    small = tl.dot(a - a_high, b, input_precision="tf32")
    small = tl.dot(a_high, b_low, small, input_precision="tf32")
    return tl.dot(a_high, b, _finite(small), input_precision="tf32")


@triton.jit
def _in_thirds(a, b):
    a_high, a_middle, a_low = _thirds(a)
    b_high, b_middle, b_low = _thirds(b)
    small = tl.dot(a_middle, b_middle, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))
    small = tl.dot(a_high, b_middle, tl.dot(a_middle, b_high, small))
    return tl.dot(a_high, b_high, _finite(small))


@triton.jit
def _thirds(x):
    high = _rounded(x, BF16_UNIT)
    middle = _cut(_plus(x - high, BF16_UNIT // 2), BF16_UNIT)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), (x - high - middle).to(tl.bfloat16)


@triton.jit
def _finite(small):
    """An infinite factor makes the small terms NaN. The large one then has the right value."""
    return tl.where(tl.abs(small) < INFINITY, small, 0.0)


@triton.jit
def _rounded(x, UNIT: tl.constexpr):
    return _cut(_plus(x, tl.where(tl.abs(x) < SAFE_TO_ROUND, UNIT // 2, 0)), UNIT)


@triton.jit
def _cut(x, UNIT: tl.constexpr):
    return (x.to(tl.int32, bitcast=True) & -UNIT).to(tl.float32, bitcast=True)


@triton.jit
def _plus(x, units):
    return (x.to(tl.int32, bitcast=True) + units).to(tl.float32, bitcast=True)
