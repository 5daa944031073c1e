"""Buffers that are read through strides, as attention's are."""

import math

from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory
from anychip.kernels.dsl.values import Index, Value
from anychip.kernels.sites import Site, Size

_STRIDES = ("offset", "batch", "head", "row")


def alignment(size: Size) -> int:
    """A number that the size is a multiple of."""
    return size.multiple if size.value is None else size.value


def strided(f: Shader, site: Site, name: str, width: int, run: int = 4) -> Memory:
    """The buffer, whose rows have a multiple of `width` elements, and are moved by runs of `run`."""
    strides = (alignment(site.sizes[f"{name}_{stride}"]) for stride in _STRIDES)
    return f.buffer(name, site.dtype, math.gcd(run, width, *strides))


def row_start(f: Shader, name: str, item: Index, head: Value, row: Value) -> Value:
    offset, by_item, by_head, by_row = (f.size(f"{name}_{stride}") for stride in _STRIDES)
    return head * by_head + row * by_row + item * by_item + offset
