# mypy: ignore-errors
"""A generated function that a kernel calls in place of reading or writing one of its buffers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Inlined(NamedTuple):
    """`function(given, at, inside, arguments)` works on the elements whose places along the buffer's axes are `at`.

    `inside` says, for each of the last two axes, which places exist. An epilogue is `given` the values to be written.
    """

    function: Any
    arguments: tuple  # its results, its inputs and its sizes
    dtype: Any  # of the pointer that it stands for


@triton.constexpr_function
def is_inlined(buffer):
    return isinstance(buffer, (tuple, tl.tuple))
