"""Write to a paged cache, and read a head from one."""

from dataclasses import dataclass

from anychip.core.paging import PAGE
from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Buffer, Matrix
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import copy_rows
from anychip.kernels.dsl.values import Index, Value, at_most
from anychip.kernels.launch import Launch
from anychip.kernels.sites import PagedAttention, PageStore
from anychip.kernels.vector.heads import Head

_TASK_ELEMENTS = 16384


def _number(array: Buffer, index: Index) -> Value:
    return array[index].cast("index_cast", "index")


def _head_rows(f: Function, name: str, buffer: Buffer, head: Value) -> Matrix:
    return Matrix(buffer + (head * f.size(f"{name}_head") + f.size(f"{name}_offset")), f.size(f"{name}_row"))


@dataclass(frozen=True)
class _Pages(Matrix):
    """One head's keys or values. A row past the `last` is the last, since prefetching asks for those."""

    table: Buffer
    page_elements: int
    last: Value

    def row(self, index: Index) -> Buffer:
        position = at_most(self.last.code.value(index), self.last)
        return self.start + (_number(self.table, position // PAGE) * self.page_elements + position % PAGE * self.pitch)


def _pages(cache: Buffer, table: Buffer, heads: int, width: int, head: Value, last: Value) -> list[_Pages]:
    starts = (cache + (head + half * heads) * (PAGE * width) for half in range(2))
    return [_Pages(start, width, table, 2 * heads * PAGE * width, last) for start in starts]


class PagedHead(Head):
    """Of one span."""

    def __init__(self, f: Function, site: PagedAttention, head: Value, span: Value) -> None:
        self.f, self.site, self.softcap, self.mask = f, site.unpaged(), site.softcap, None
        q, cache = _head_rows(f, "q", f.input("q", site.dtype), head), f.input("cache", site.dtype)
        positions, starts, table, spans = (
            f.input(name, "i32") for name in ("positions", "starts", "table", "span_list")
        )
        first, self.queries = _number(spans, 2 * span), _number(spans, 2 * span + 1)
        self.lead = _number(positions, first)
        self.keys = keys = self.lead + self.queries
        self.q, width = Matrix(q.row(first), q.pitch), site.head_size
        its_head, its_table = head // (site.heads // site.kv_heads), table + _number(starts, first)
        self.k, self.v = _pages(cache, its_table, site.kv_heads, width, its_head, keys - 1)
        self.out = Matrix(f.result(site.dtype) + (first * site.heads + head) * width, site.heads * width)


def store_pages(site: PageStore, unit: VectorUnit) -> Launch:
    f, block = Function(unit, site.sizes), ceil_div(_TASK_ELEMENTS, 2 * site.heads * site.width)
    given = {name: f.input(name, site.dtype) for name in "kv"}
    positions, starts, table = (f.input(name, "i32") for name in ("positions", "starts", "table"))
    cache = f.result(site.dtype)

    with f.task() as (number, _):
        for token in f.range(number * block, at_most((number + 1) * block, f.size("tokens"))):
            position, its_table = _number(positions, token), table + _number(starts, token)
            for head in f.range(0, site.heads):
                targets = _pages(cache, its_table, site.heads, site.width, head, position)
                for (name, buffer), target in zip(given.items(), targets, strict=True):
                    copy_rows(
                        f, _head_rows(f, name, buffer, head).row(token), 0, target.row(position), 0, 1, site.width
                    )

    return f.launch("vector.store_pages", f"{block} tokens", lambda sizes: (ceil_div(sizes["tokens"], block), 1))
