"""Write to a paged KV cache, and find a head's rows in one."""

from dataclasses import dataclass

from anychip.core.paging import PAGE
from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Buffer, Matrix
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import copy_rows
from anychip.kernels.dsl.values import Index, Value, at_most
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import (
    Launch,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import PageStore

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


def head_pages(cache: Buffer, table: Buffer, heads: int, width: int, head: Value, last: Value) -> list[_Pages]:
    starts = (cache + (head + half * heads) * (PAGE * width) for half in range(2))
    return [_Pages(start, width, table, 2 * heads * PAGE * width, last) for start in starts]


@register(PageStore, "vector", supports=[FLOATS])
def store_pages(site: PageStore, unit: VectorUnit) -> Launch:
    f, block = Function(unit, site.sizes), ceil_div(_TASK_ELEMENTS, 2 * site.heads * site.width)
    given = {name: f.input(name, site.dtype) for name in "kv"}
    positions, starts, table = (f.input(name, "i32") for name in ("positions", "starts", "table"))
    cache = f.result(site.dtype)

    with f.task() as (number, _):
        for token in f.range(number * block, at_most((number + 1) * block, f.size("tokens"))):
            position, its_table = index_at(positions, token), table + index_at(starts, token)
            for head in f.range(0, site.heads):
                targets = head_pages(cache, its_table, site.heads, site.width, head, position)
                for (name, buffer), target in zip(given.items(), targets, strict=True):
                    copy_rows(f, head_rows(f, name, buffer, head).row(token), 0, target.row(position), 0, 1, site.width)

    return f.launch("vector.store_pages", f"{block} tokens", lambda sizes: (ceil_div(sizes["tokens"], block), 1))
