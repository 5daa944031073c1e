"""Rounding to the KV cache's fp8, for vector kernels and shaders. `core.fp8_cache` has the rules."""

import math
from collections.abc import Sequence

from anychip.core.fp8_cache import MIN_PEAK
from anychip.kernels.dsl.buffers import bf16_bits
from anychip.kernels.dsl.values import Value, at_least, where


def size_bits(values: Value) -> Value:
    """The magnitudes as integers, among which NaN is on top."""
    return values.cast("bitcast", "i32") & 0x7FFFFFFF


def scale_for(peak: Value, code: float) -> Value:
    """The bf16 that maps a row's peak, which is in `size_bits`, to `code`."""
    size = peak.cast("bitcast", "f32")
    return where(size < math.inf, bf16_bits(at_least(size, MIN_PEAK) / code) << 16, 0x7FC00000).cast("bitcast", "f32")


def squared_errors(levels: Value, code: float) -> Value:
    """Of rounding the levels of a row whose peak is at `code`. They are integers, which add up alike in any order."""
    rounded = ((levels.cast("bitcast", "i32") + (1 << 19)) & -(1 << 20)).cast("bitcast", "f32")
    errors = (rounded - levels) * (8192 / code)
    return (errors * errors).cast("fptosi", "i32")


def best_scale(scales: Sequence[Value], errors: Sequence[Value]) -> Value:
    """The first of those with the least error. If the scales are NaN, the errors are undefined."""
    best, least = scales[0], errors[0]
    for scale, error in zip(scales[1:], errors[1:], strict=True):
        best, least = where(error < least, scale, best), where(error < least, error, least)
    return where(scales[0].cast("bitcast", "i32") < 0x7F800000, best, scales[0])


def nearest_codes(levels: Value) -> Value:
    """Each in the low byte of an i32. Adding a large number rounds a small one, and leaves it in the lowest bits."""
    bits = size_bits(levels)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (abs(levels) + 16384.0).cast("bitcast", "i32")
    return where(bits < 121 << 23, subnormal, normal) & 0x7F | levels.cast("bitcast", "i32") >> 31 << 7
