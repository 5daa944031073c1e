"""Attention to a paged KV cache, with a workgroup for each head of 32 tokens."""

import math

from anychip.core.paging import PAGE, SPAN
from anychip.core.target import Spirv
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Value
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import (
    Declined,
    Launch,
    TripCount,
    decline_attention,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import PagedAttention
from anychip.kernels.spirv.attention import (
    BLOCK,
    MAX_VALUE_SIZE,
    SIDE,
    Head,
    attend,
    row_start,
    steps_by_block,
    strided,
)


@register(PagedAttention, "spirv", supports=[FLOATS, "window", "softcap"])
def paged_attention(site: PagedAttention, _: Spirv) -> Launch | Declined:
    if declined := decline_attention(site.unpaged(), math.inf, MAX_VALUE_SIZE):
        return declined
    f, width, blocks = Shader(site.sizes, SIDE * SIDE), site.head_size, SPAN // BLOCK
    q, cache = strided(f, site, "q", width), f.buffer("cache", site.dtype, width % 4 == 0)
    positions, starts, table, spans = (
        f.buffer(name, "i32", False) for name in ("positions", "starts", "table", "span_list")
    )
    buffers = {"q": q, "k": cache, "v": cache, "out": f.buffer("out", site.dtype, width % 4 == 0)}

    with f.workgroup(f.value(f.size("spans")) * (blocks * site.heads)) as tile:
        top, head, span = tile % blocks * BLOCK, tile // blocks % site.heads, tile // blocks // site.heads
        first, queries = spans.index(2 * span), spans.index(2 * span + 1)
        lead, pages = positions.index(first), starts.index(first)

        def start(name: str, row: Value) -> Value:
            if name == "q":
                return row_start(f, name, 0, head, first + row)
            if name == "out":
                return ((first + row) * site.heads + head) * width
            half = table.index(pages + row // PAGE) * 2 + int(name == "v")
            return ((half * site.kv_heads + head // (site.heads // site.kv_heads)) * PAGE + row % PAGE) * width

        with f.when(top < queries):
            attend(f, site.unpaged(), Head(buffers, start, queries, lead + queries, lead, site.softcap), top)

    f.size("entries")  # which bound the keys
    by_block = steps_by_block(site.unpaged())
    steps = TripCount(2 * by_block, "entries", by_block, BLOCK // PAGE)
    return f.finish("paged_attention", "32x32", lambda n: n["spans"] * (blocks * site.heads), steps)
