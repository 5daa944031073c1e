"""Write to a paged KV cache, and find a head's rows in one."""

from collections.abc import Iterator
from dataclasses import dataclass

from anychip.core import fp8_cache
from anychip.core.paging import PAGE
from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl import e4m3
from anychip.kernels.dsl.buffers import Buffer, Matrix
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import copy_rows
from anychip.kernels.dsl.values import Index, Type, Value, at_least, at_most
from anychip.kernels.features import CACHES, FLOATS
from anychip.kernels.launch import (
    Launch,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import PagedAttention, PageStore
from anychip.kernels.vector.heads import Rows

_TASK_ELEMENTS = 16384


def index_at(array: Buffer, index: Index) -> Value:
    return array[index].cast("index_cast", "index")


def head_rows(f: Function, name: str, buffer: Buffer, head: Value) -> Matrix:
    return Matrix(buffer + (head * f.size(f"{name}_head") + f.size(f"{name}_offset")), f.size(f"{name}_row"))


@dataclass(frozen=True)
class _Pages(Matrix):
    """One head's keys or values. A row past the `last` is the last, since prefetching asks for those."""

    table: Buffer
    page_elements: int
    last: Value

    def row(self, index: Index) -> Buffer:
        position = at_most(self.last.code.value(index), self.last)
        return self.start + (index_at(self.table, position // PAGE) * self.page_elements + position % PAGE * self.pitch)


class PagedCache:
    """The memory of a site's KV cache, as each type that it may hold."""

    def __init__(self, f: Function, site: PageStore | PagedAttention, floats: Buffer, heads: int, width: int) -> None:
        self._f, self._type, self._floats, self._heads, self._width = f, site.cache, floats, heads, width
        if site.cache != "float":
            self._codes, self._scales = f.viewed(floats, "fp8"), f.viewed(floats, "bf16")

    def types(self) -> Iterator[bool]:
        """Whether it holds fp8. Where that is known only at run time, this is a branch for each answer."""
        f = self._f
        if self._type != "either":
            yield self._type == "fp8"
            return
        is_fp8 = f.value(f.size("fp8")).equals(fp8_cache.IN_FP8)
        with f.when(~is_fp8):
            yield False
        with f.when(is_fp8):
            yield True

    def rows(self, is_fp8: bool, table: Buffer, head: Value, last: Value, ahead: Index = 0) -> tuple[Rows, Rows]:
        """A head's keys and values, in the pages that are `ahead` of those in the table."""
        heads, width = self._heads, self._width
        memory, pitch, page, scales = self._floats, width, 2 * heads * PAGE * width, None
        if is_fp8:
            memory, pitch, page = self._codes, fp8_cache.pitch(width), fp8_cache.page_bytes((2, heads, PAGE, width))
            first = self._scales + (head * (2 * PAGE) + fp8_cache.code_bytes(heads, width) // 2)
            scales = _Pages(first, 2, table, page // 2, last)
        starts = (memory + ((head + half * heads) * (PAGE * pitch) + ahead * page) for half in range(2))
        keys, values = (Rows(_Pages(start, pitch, table, page, last), scales, n) for n, start in enumerate(starts))
        return keys, values


def _quantize(f: Function, source: Buffer, width: int, target: Rows, position: Value) -> None:
    peaks, choices = [f.constant(0, Type("i32", f.lanes))], fp8_cache.PEAK_CODES[target.half]
    for start, mask in f.vectors(width, carry=peaks):
        peaks[0] = at_least(peaks[0], e4m3.size_bits(source.load(start, mask)))
    peak, errors = peaks[0].fold(at_least), [f.constant(0, Type("i32", f.lanes))] * len(choices)
    scales = [e4m3.scale_for(peak, code) for code in choices]
    inverses = [1 / scale for scale in scales]
    for start, mask in f.vectors(width if len(choices) > 1 else 0, carry=errors):
        values = source.load(start, mask)
        for n, code in enumerate(choices):
            errors[n] += e4m3.squared_errors(values * inverses[n], code)
    scale, codes = e4m3.best_scale(scales, [each.sum() for each in errors]), target.elements.row(position)
    assert target.scales
    target.scales.row(position).store(target.half, scale)
    for start, mask in f.vectors(width):
        padded = None if mask is None else f.first_lanes(fp8_cache.pitch(width) - start, f.lanes)
        codes.store(start, e4m3.nearest_codes(source.load(start, mask) / scale).cast("trunci", "i8"), padded)


@register(PageStore, "vector", supports=[FLOATS, CACHES])
def store_pages(site: PageStore, unit: VectorUnit) -> Launch:
    f, block = Function(unit, site.sizes), ceil_div(_TASK_ELEMENTS, 2 * site.heads * site.width)
    given = {name: f.input(name, site.dtype) for name in "kv"}
    positions, starts, table = (f.input(name, "i32") for name in ("positions", "starts", "table"))
    cache = PagedCache(f, site, f.result(site.dtype), site.heads, site.width)

    with f.task() as (number, _):
        for is_fp8 in cache.types():
            for token in f.range(number * block, at_most((number + 1) * block, f.size("tokens"))):
                position, its_table = index_at(positions, token), table + index_at(starts, token)
                for head in f.range(0, site.heads):
                    targets = cache.rows(is_fp8, its_table, head, position, f.size("fp8") // fp8_cache.STORED_AHEAD)
                    for (name, buffer), target in zip(given.items(), targets, strict=True):
                        source = head_rows(f, name, buffer, head).row(token)
                        if is_fp8:
                            _quantize(f, source, site.width, target, position)
                        else:
                            copy_rows(f, source, 0, target.elements.row(position), 0, 1, site.width)

    return f.launch("vector.store_pages", f"{block} tokens", lambda sizes: (ceil_div(sizes["tokens"], block), 1))
