"""The paged KV cache: where a token's row is, and the kernel that writes those."""

import math

from anychip.core.paging import PAGE
from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory
from anychip.kernels.dsl.values import Value
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Launch, TripCount
from anychip.kernels.registry import register
from anychip.kernels.sites import PageStore
from anychip.kernels.spirv.strides import row_start, strided

_THREADS = 64


def cached_row(table: Memory, pages: Value, heads: int, name: str, head: Value, position: Value) -> Value:
    """The number of the row of "k" or "v", for a sequence whose pages start at `pages` in the table."""
    half = table.index(pages + position // PAGE) * 2 + int(name == "v")
    return (half * heads + head) * PAGE + position % PAGE


@register(PageStore, "spirv", supports=[FLOATS])
def store_pages(site: PageStore, _: Spirv) -> Launch:
    """A thread has four elements of a key, and four of a value."""
    f, vectors = Shader(site.sizes, _THREADS), ceil_div(site.width, 4)
    given = {name: strided(f, site, name, site.width) for name in "kv"}
    positions, starts, table = (f.buffer(name, "i32") for name in ("positions", "starts", "table"))
    cache = f.buffer("cache", site.dtype, math.gcd(site.width, 4))
    count = f.value(f.size("tokens")) * (site.heads * vectors)

    with f.workgroup(ceil_div(count, _THREADS)) as group, f.when((number := group * _THREADS + f.thread) < count):
        column, head, token = number % vectors * 4, number // vectors % site.heads, number // vectors // site.heads
        for name, buffer in given.items():
            row = cached_row(table, starts.index(token), site.heads, name, head, positions.index(token))
            four = buffer.four(row_start(f, name, 0, head, token), column, site.width)
            cache.put(row * site.width, column, site.width, [four])

    config = f"{_THREADS} threads"
    return f.finish(
        "store_pages", config, lambda n: ceil_div(n["tokens"] * (site.heads * vectors), _THREADS), TripCount(1)
    )
