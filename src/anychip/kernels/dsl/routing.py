"""What the routing kernels share."""

from anychip.kernels.dsl.values import Value, where

TAKEN = -(2**31) + 1  # less than any score's key


def key_of(score: Value) -> Value:
    """An integer that rises with the score, and is greatest for NaN."""
    bits = score.cast("bitcast", "i32")
    size = bits & 0x7FFFFFFF
    return where(size > 0x7F800000, 0x7FFFFFFF, where(bits < 0, 0 - size, bits))
