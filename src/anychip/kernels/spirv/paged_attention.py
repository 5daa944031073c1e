"""Attention to a paged KV cache. Spans of several tokens take flash attention's way, and lone tokens their own."""

import math

from anychip.core.paging import PAGE, SPAN
from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.cache_types import in_stages
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Value, at_least, where
from anychip.kernels.features import CACHES, FLOATS, PAGED
from anychip.kernels.launch import Declined, Launch, TripCount, decline_attention
from anychip.kernels.registry import register
from anychip.kernels.sites import PagedAttention
from anychip.kernels.spirv.attention import MAX_VALUE_SIZE, walk_for
from anychip.kernels.spirv.decode_attention import join_parts, split_keys
from anychip.kernels.spirv.fp8_pages import Fp8Pages
from anychip.kernels.spirv.heads import Head
from anychip.kernels.spirv.paged_options import PagedOptions
from anychip.kernels.spirv.pages import cached_row
from anychip.kernels.spirv.strides import row_start, strided


@register(PagedAttention, "spirv", supports=[FLOATS, CACHES, *PAGED, "stage=parts|join|spans"], split=in_stages)
def paged_attention(site: PagedAttention, family: Spirv) -> Launch | Declined:
    if declined := decline_attention(site.unpaged(), math.inf, MAX_VALUE_SIZE):
        return declined
    if site.stage != "spans":
        return split_keys(site, family) if site.stage == "parts" else join_parts(site)
    walk, width = walk_for(site.unpaged(), family), site.head_size
    f, blocks, alignment = (
        Shader(site.sizes, walk.threads, walk.subgroup),
        ceil_div(SPAN, walk.queries),
        math.gcd(width, walk.run),
    )
    q = strided(f, site, "q", width, walk.run)
    cache = Fp8Pages(f, site.kv_heads, width) if site.cache == "fp8" else f.buffer("cache", site.dtype, alignment)
    pitch = cache.pitch if isinstance(cache, Fp8Pages) else width
    positions, starts, table, spans = (f.buffer(name, "i32") for name in ("positions", "starts", "table", "span_list"))
    options = PagedOptions(f, site)
    buffers = {"q": q, "out": f.buffer("out", site.dtype, alignment)}

    with f.workgroup(f.value(f.size("spans")) * (blocks * site.heads)) as tile:
        top, head, span = tile % blocks * walk.queries, tile // blocks % site.heads, tile // blocks // site.heads
        first, queries = spans.index(2 * span), spans.index(2 * span + 1)
        lead, pages = positions.index(first), starts.index(first)
        keys = options.keys(first, lead + queries)
        pages = where(keys > 0, pages, 0) if site.ends else pages  # a walk may load a row even if there are no keys

        def start(name: str, row: Value) -> Value:
            if name == "q":
                return row_start(f, name, 0, head, first + row)
            if name == "out":
                return ((first + row) * site.heads + head) * width
            row = at_least(row, 0) if site.ends else row
            return cached_row(table, pages, site.kv_heads, name, head // (site.heads // site.kv_heads), row) * pitch

        with f.when((top < queries) & (queries > 1)):
            plain = Head(f, site.unpaged(), buffers, start, queries, keys, lead, cache=cache)
            walk.attend(options.applied(plain, head, first), top)

    f.size("entries")  # which bound the keys
    steps = TripCount(2 * walk.steps, "entries", walk.steps, walk.keys // PAGE)
    return f.finish(
        "paged_attention",
        walk.config,
        lambda n: (n["tokens"] > n["spans"]) * n["spans"] * (blocks * site.heads),
        steps,
    )
