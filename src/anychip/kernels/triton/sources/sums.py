# mypy: ignore-errors
"""Kahan's summation, for sums that are too long for one chain of additions."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
KEYS = tl.constexpr(512)  # between two carries in attention


@triton.jit
def carry(high, low):
    """Terms are added to `low`. This moves into `high` as much of that as it can hold."""
    total = high + low
    return total, tl.where(tl.abs(total) < INFINITY, low - (total - high), 0.0)


@triton.jit
def carry_attention(start, N: tl.constexpr, scale, high_sum, high, weight_sum, total):
    """After the `N` keys from `start` on. `scale` is how much the high parts have decayed since the last carry."""
    if (start + N) // KEYS > start // KEYS:
        high_sum, weight_sum = carry(high_sum * scale, weight_sum)
        high, total = carry(high * scale[:, None], total)
        scale = tl.full(scale.shape, 1.0, tl.float32)
    return scale, high_sum, high, weight_sum, total
