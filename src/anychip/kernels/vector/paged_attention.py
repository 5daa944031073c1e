"""Attention to a paged KV cache, with a task for each head of a span."""

from collections.abc import Iterator

from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Matrix
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Value, at_most
from anychip.kernels.features import CACHES, FLOATS, PAGED
from anychip.kernels.launch import (
    Declined,
    Launch,
    decline_attention,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import PagedAttention
from anychip.kernels.vector.attention import MAX_HEAD_SIZE, Blocking, attend
from anychip.kernels.vector.heads import Head, Rows
from anychip.kernels.vector.pages import PagedCache, head_rows, index_at


@register(PagedAttention, "vector", supports=[FLOATS, CACHES, *PAGED])
def paged_attention(site: PagedAttention, unit: VectorUnit) -> Launch | Declined:
    if declined := decline_attention(site.unpaged(), MAX_HEAD_SIZE, MAX_HEAD_SIZE):
        return declined
    plan, f = Blocking.of(site.unpaged(), unit), Function(unit, site.sizes)
    with f.task() as (number, span):
        head = _PagedHead(f, site, number, f.value(f.size("spans")) - 1 - span)
        for top in f.range(0, head.queries, plan.queries):
            attend(head, plan, top, at_most(head.queries - top, plan.queries))
    return f.launch("vector.paged_attention", str(plan), lambda sizes: (site.heads, sizes["spans"]))


class _PagedHead(Head):
    """One head of one span, whose keys and values are found through the block table."""

    def __init__(self, f: Function, site: PagedAttention, head: Value, span: Value) -> None:
        self.f, self.site, self.softcap, self.mask = f, site.unpaged(), site.softcap, None
        q = head_rows(f, "q", f.input("q", site.dtype), head)
        self._cache = PagedCache(f, site, f.input("cache", site.dtype), site.kv_heads, site.head_size)
        positions, starts, table, spans = (
            f.input(name, "i32") for name in ("positions", "starts", "table", "span_list")
        )
        first, self.queries = index_at(spans, 2 * span), index_at(spans, 2 * span + 1)
        self.lead = index_at(positions, first)
        self.ends = index_at(f.input("ends", "i32"), first) if site.ends else None
        self.sink = f.input("sinks", site.dtype)[head] if site.sinks else None
        self.bias = f.input("bias", site.dtype) + head * site.distances if site.distances else None
        self.distances = site.distances
        self.keys = self.past_ends(self.lead + self.queries)
        self.q, width = Matrix(q.row(first), q.pitch), site.head_size
        self._table, self._kv_head = table + index_at(starts, first), head // (site.heads // site.kv_heads)
        self.out = Matrix(f.result(site.dtype) + (first * site.heads + head) * width, site.heads * width)

    def stored(self) -> Iterator[tuple[Rows, Rows]]:
        for is_fp8 in self._cache.types():
            yield self._cache.rows(is_fp8, self._table, self._kv_head, self.f.value(self.keys) - 1)
