# mypy: ignore-errors
"""The functions that generated kernels call. A NARROW result is about to be rounded to 16 bits."""

import triton
import triton.language as tl

LOG2_E, LOG2_E_REST = tl.constexpr(1.4426950216293335), tl.constexpr(1.925963033500011e-08)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def exp(x, NARROW: tl.constexpr):
    """The hardware's power of two, corrected for the rounding of its argument, and continued to subnormal results."""
    power = x * LOG2_E
    low = power < -100.0
    result = tl.exp2(tl.where(low, power + 64.0, power))
    if not NARROW:
        error = x * LOG2_E_REST + tl.fma(x, LOG2_E, power * -1.0)
        result = tl.where(tl.abs(x) < 88.0, result + result * (error * LN_2), result)
    return tl.where(low, result * 5.421010862427522e-20, result)


@triton.jit
def log(x, BASE_2: tl.constexpr):
    low = x < 1.1754943508222875e-38
    scaled = tl.where(low, x * 4294967296.0, x)
    result = tl.log2(scaled) if BASE_2 else tl.log(scaled)
    return tl.where(low, result - (32.0 if BASE_2 else 32.0 * LN_2), result)


@triton.jit
def divide(x, y, NARROW: tl.constexpr):
    """`/` is two units off in the last place, which a floor that follows would show."""
    return x / y if NARROW else tl.div_rn(x, y)


@triton.jit
def sigmoid(x, NARROW: tl.constexpr):
    return 1.0 / (1.0 + (tl.exp2(x * -LOG2_E) if NARROW else exp(x * -1.0, False)))


@triton.jit
def nearest(x):
    size = tl.abs(x)
    whole = (size + 8388608.0 - 8388608.0).to(tl.int32, bitcast=True)
    sign = x.to(tl.int32, bitcast=True) ^ size.to(tl.int32, bitcast=True)
    return tl.where(size < 8388608.0, (whole | sign).to(tl.float32, bitcast=True), x)


@triton.jit
def maximum(x, y):
    return tl.where((x > y) | (x != x), x, y)


@triton.jit
def minimum(x, y):
    return tl.where((x < y) | (x != x), x, y)


@triton.jit
def add(x, y):
    return x + y


@triton.jit
def mul(x, y):
    return x * y
