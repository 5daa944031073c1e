"""Round to fp8 (e4m3) or fp4 (e2m1) with whole-array arithmetic. ml_dtypes gives the same codes, one at a time."""

import numpy as np

from anychip.core.dtypes import Array

_FORMATS = {"fp8": (3, -6, 128), "fp4": (1, 0, 8)}  # the mantissa's bits, the least normal exponent, and the sign


def encode(sizes: Array, negative: Array, element: str, spare: Array) -> Array:
    """The i8 codes of f32 `sizes`, from 0 to the format's largest. All three arrays are overwritten.

    Each size is added to an f32 whose last place is the format's step at that size, so the sum rounds it, ties to even.
    That addend's low bits hold the code's exponent, so the sum's low byte is the code.
    """
    mantissa, least, sign = _FORMATS[element]
    addends, floor, unit = spare.view(np.int32), np.int32(127 + least), (1 << 23) + (1 << mantissa)
    np.right_shift(sizes.view(np.int32), 23, out=addends)
    addends.clip(floor, np.int32(255), out=addends)
    addends *= unit
    addends += ((23 - mantissa) << 23) - (floor << mantissa)
    sizes += spare
    codes, signs = sizes.view(np.int32).astype(np.uint8), negative.view(np.uint8)
    signs *= sign
    codes |= signs
    return codes.view(np.int8)
