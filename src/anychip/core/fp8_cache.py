"""A page of the KV cache in fp8: the e4m3 codes [2, heads, PAGE, size], and then a scale for each row of them."""

import math
from collections.abc import Sequence


def page_bytes(shape: Sequence[int]) -> int:
    """The size of a page that has this shape in floats."""
    return math.prod(shape[:-1]) * (shape[-1] + 2)
