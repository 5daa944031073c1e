"""A product of matrices as shaders see it: how to read each side, and what to do with the sums.

Linear layers, convolutions and batched matmuls each describe themselves so, and share the two GEMM kernels.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from anychip.kernels.dsl.native import ACTIVATIONS
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory, Run
from anychip.kernels.dsl.values import Index, Value, at_most
from anychip.kernels.features import one_of
from anychip.kernels.launch import Sizes
from anychip.kernels.sites import Convolution, Linear, Size

EPILOGUES = ("bias", one_of("activation", ACTIVATIONS), "residual")
Line = Callable[[Value], Run]  # a row of the left side or a column of the right one: its run that starts at a depth
Finish = Callable[[Value, Value, Value, list[Value]], None]  # gets a batch item, a row, a column, and a run of sums


@dataclass(frozen=True)
class Side:
    """One factor. Past the depth it gives zeros, and past its last line anything."""

    line: Callable[[Value, Value], Line]  # of a batch item and a line's number
    turned: bool = False  # a run goes across lines, from that one on, at one depth
    begin: Callable[[Value], Value] | None = None  # starts on a batch item, and gives whether that has any lines


@dataclass(frozen=True)
class Product:
    """A batch of products. Each count is a formula of the site's sizes."""

    name: str
    dtype: str
    sizes: Mapping[str, Size]
    batch: Callable[[Sizes], Any]
    rows: Callable[[Sizes], Any]
    columns: Callable[[Sizes], Any]
    depth: int | None  # `None` is the size "depth"
    bind: Callable[[Shader, int], tuple[Side, Side, Finish]]  # declares the buffers, for runs of that many elements
    decodes: bool = False  # its right side is quantized


@contextmanager
def tile_of(f: Shader, left: Side, batch: Index, each: Index) -> Iterator[Value]:
    """The body, for each tile of the items that are not empty. An item has `each` tiles."""
    with f.workgroup(batch * each) as tile, f.when(left.begin(tile // each)) if left.begin else nullcontext():
        yield tile


class SizesOf(dict[str, Index]):
    """A shader's sizes, for a formula."""

    def __init__(self, f: Shader):
        self._f = f

    def __missing__(self, name: str) -> Index:
        return self._f.size(name)


def known(formula: Callable[[Sizes], Any], sizes: Mapping[str, Size]) -> int | None:
    """A count, if it does not depend on a dynamic size."""
    count = formula({name: math.nan if size.value is None else size.value for name, size in sizes.items()})
    return count if isinstance(count, int) else None


def dense(
    memory: Memory, start: Callable[[Value], Index], stride: Index, lines: Index, depth: Index, width: int
) -> Side:
    """A matrix with a row for each line, at the `start` of a batch item."""

    def line(item: Value, number: Value) -> Line:
        begin = at_most(number, lines - 1) * stride + start(item)
        return lambda first: memory.run(begin, first, depth, width)

    return Side(line)


def turned(
    memory: Memory, start: Callable[[Value], Index], stride: Index, lines: Index, depth: Index, width: int
) -> Side:
    """A matrix with a column for each line."""

    def line(item: Value, number: Value) -> Line:
        begin = start(item)
        return lambda first: memory.run(first * stride + begin, number, lines, width, first < depth)

    return Side(line, turned=True)


class Epilogue:
    """The last buffers of a layer, and the work after its sums. Runs start at multiples of `alignment`."""

    def __init__(self, f: Shader, site: Linear | Convolution, alignment: int):
        self._site, self._f = site, f
        self._bias, self._residual = (
            f.buffer(name, site.dtype, alignment) if getattr(site, name) else None for name in ("bias", "residual")
        )
        self._out = f.buffer("out", "f32" if isinstance(site, Linear) and site.wide_result else site.dtype, alignment)

    def put(self, row: Value, offset: Index, column: Value, count: int, sums: list[Value]) -> None:
        """Finish a run from `column` of the `count` outputs that start at `offset`."""
        site, start = self._site, row * self._site.outputs + offset

        def plus(memory: Memory | None, begin: Index, values: list[Value]) -> list[Value]:
            terms = memory.run(begin, column, count, 4 * len(values)).fours() if memory else None
            return values if terms is None else list(map(Value.__add__, values, terms))

        first = isinstance(site, Convolution) and site.residual_first
        sums = plus(self._residual if first else None, start, plus(self._bias, offset, sums))
        sums = list(map(ACTIVATIONS[site.activation], sums)) if site.activation else sums
        self._out.put(start, column, count, plus(None if first else self._residual, start, sums))
