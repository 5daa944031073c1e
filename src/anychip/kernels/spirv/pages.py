"""Write to a paged KV cache, with a thread for four elements of a key and four of a value."""

from anychip.core.paging import PAGE
from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import (
    Launch,
    TripCount,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import PageStore
from anychip.kernels.spirv.attention import row_start, strided

_THREADS = 64


@register(PageStore, "spirv", supports=[FLOATS])
def store_pages(site: PageStore, _: Spirv) -> Launch:
    f, vectors = Shader(site.sizes, _THREADS), ceil_div(site.width, 4)
    given = {name: strided(f, site, name, site.width) for name in "kv"}
    positions, starts, table = (f.buffer(name, "i32", False) for name in ("positions", "starts", "table"))
    cache, count = (
        f.buffer("cache", site.dtype, site.width % 4 == 0),
        f.value(f.size("tokens")) * (site.heads * vectors),
    )

    with f.workgroup(ceil_div(count, _THREADS)) as group, f.when((number := group * _THREADS + f.thread) < count):
        column, head, token = number % vectors * 4, number // vectors % site.heads, number // vectors // site.heads
        position = positions.index(token)
        page = table.index(starts.index(token) + position // PAGE)
        for half, (name, buffer) in enumerate(given.items()):
            start = (((page * 2 + half) * site.heads + head) * PAGE + position % PAGE) * site.width
            cache.put_four(
                start, column, site.width, buffer.four(row_start(f, name, 0, head, token), column, site.width)
            )

    config = f"{_THREADS} threads"
    return f.finish(
        "store_pages", config, lambda n: ceil_div(n["tokens"] * (site.heads * vectors), _THREADS), TripCount(1)
    )
