"""The paged KV cache: where a token's row is, and the kernel that writes those."""

import math
from collections.abc import Callable

from anychip.core.fp8_cache import STORED_AHEAD
from anychip.core.paging import PAGE
from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.cache_types import by_type
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory
from anychip.kernels.dsl.values import Value, at_most
from anychip.kernels.features import CACHES, FLOATS
from anychip.kernels.launch import Launch, TripCount
from anychip.kernels.registry import register
from anychip.kernels.sites import PageStore
from anychip.kernels.spirv.fp8_pages import Fp8Pages, team
from anychip.kernels.spirv.strides import row_start, strided

_THREADS = 64


def cached_row(table: Memory, pages: Value, heads: int, name: str, head: Value, position: Value) -> Value:
    """The number of the row of "k" or "v", for a sequence whose pages start at `pages` in the table."""
    half = table.index(pages + position // PAGE) * 2 + int(name == "v")
    return (half * heads + head) * PAGE + position % PAGE


@register(PageStore, "spirv", supports=[FLOATS, CACHES], split=by_type)
def store_pages(site: PageStore, family: Spirv) -> Launch:
    return _store_codes(site, family) if site.cache == "fp8" else _store_floats(site)


def _inputs(f: Shader, site: PageStore) -> tuple[dict[str, Memory], Callable[[str, Value, Value], Value]]:
    """The keys and values, and a function from one of those names, a token and a head to their row in the cache."""
    given = {name: strided(f, site, name, site.width) for name in "kv"}
    positions, starts, table = (f.buffer(name, "i32") for name in ("positions", "starts", "table"))

    def row_of(name: str, token: Value, head: Value) -> Value:
        return cached_row(table, starts.index(token), site.heads, name, head, positions.index(token))

    return given, row_of


def _store_codes(site: PageStore, family: Spirv) -> Launch:
    """A team of threads has a key and its value."""
    f, threads = Shader(site.sizes, _THREADS, family.subgroup), team(site.width, _THREADS)
    (given, row_of), cache = _inputs(f, site), Fp8Pages(f, site.heads, site.width)
    count, teams = f.value(f.size("tokens")) * site.heads, _THREADS // threads

    with f.workgroup(ceil_div(count, teams)) as group:
        number = group * teams + f.thread // threads
        token, head = at_most(number, count - 1) // site.heads, number % site.heads
        columns = [f.thread % threads * 4 + left for left in range(0, site.width, 4 * threads)]
        fours = [
            [buffer.four(row_start(f, name, 0, head, token), column, site.width) for column in columns]
            for name, buffer in given.items()
        ]
        cache.store([row_of(name, token, head) for name in given], fours, number < count)

    config = f"{threads} threads to a row in fp8"
    return f.finish("store_pages", config, lambda n: ceil_div(n["tokens"] * site.heads, teams), TripCount(1))


def _store_floats(site: PageStore) -> Launch:
    """A thread has four elements of a key, and four of a value."""
    f, vectors = Shader(site.sizes, _THREADS), ceil_div(site.width, 4)
    (given, row_of), cache = _inputs(f, site), f.buffer("cache", site.dtype, math.gcd(site.width, 4))
    count = f.value(f.size("tokens")) * (site.heads * vectors)

    with f.workgroup(ceil_div(count, _THREADS)) as group, f.when((number := group * _THREADS + f.thread) < count):
        column, head, token = number % vectors * 4, number // vectors % site.heads, number // vectors // site.heads
        for name, buffer in given.items():
            row = row_of(name, token, head) + f.size("fp8") // STORED_AHEAD * (2 * site.heads * PAGE)
            four = buffer.four(row_start(f, name, 0, head, token), column, site.width)
            cache.put(row * site.width, column, site.width, [four])

    config = f"{_THREADS} threads"
    return f.finish(
        "store_pages", config, lambda n: ceil_div(n["tokens"] * (site.heads * vectors), _THREADS), TripCount(1)
    )
