"""Causal attention of a step's tokens to a paged KV cache. `core.paging` describes the operands."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anychip.core.paging import PAGE, ZEROED_CACHE
from anychip.kernels import sites
from anychip.ops.attention import ATTENTION
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, torch
from anychip.ops.base.request import Operand, Request, describe, strided
from anychip.ops.store_pages import CACHE, INDICES, places

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


def paged_attention(
    q: Tensor, cache: Tensor, positions: Tensor, starts: Tensor, table: Tensor, spans: Tensor,
    scale: float, window: int, softcap: float,
) -> Tensor:  # fmt: skip
    """Attention through the block table.

    Every token attends to all the pages in the table, with a mask for its own. Only kernels need the `spans`.
    """
    heads, size, count = cache.shape[2], cache.shape[4], table.shape[0] * PAGE
    pages = cache.index_select(0, table.long())
    k, v = (half.permute(1, 2, 0, 3, 4).reshape(1, heads, count, size) for half in pages.chunk(2, 1))
    first, own = (x.unsqueeze(1) for x in places(positions, starts))
    if window:
        first = torch.maximum(first, own + (1 - window))
    keys = torch.arange(count, device=q.device)
    mask = ((keys >= first) & (keys <= own)).unsqueeze(0).unsqueeze(0)
    result: Tensor = ATTENTION(q, k, v, mask, scale=scale, softcap=softcap)
    return result.permute(0, 2, 1, 3)


class PagedAttention(Operator):
    """The operator `anychip.paged_attention`."""

    types = f"T[1, heads, tokens, size], {CACHE}, {INDICES}, i32[_, 2] -> T[1, tokens, heads, size]"
    label, strided = "attention", True
    fallback_needs = (ZEROED_CACHE,)  # it reads the rows that no token has written, and zero times NaN is NaN

    def requests(
        self, op: "Op", q: Operand, cache: Operand, positions: Operand, starts: Operand, table: Operand, spans: Operand,
        scale: float, window: int, softcap: float,
    ) -> Iterator[Request]:  # fmt: skip
        _, heads, tokens, size = q.shape
        sizes = {"tokens": tokens, "spans": spans.shape[0], "entries": table.shape[0]}
        buffers = {"q": strided("q", q, sizes), "cache": cache, "positions": positions, "starts": starts}
        site = sites.PagedAttention(q.dtype, describe(sizes), heads, cache.shape[2], size, scale, window, softcap)
        yield Request(site, buffers | {"table": table, "span_list": spans}, sizes)


PAGED_ATTENTION = PagedAttention("anychip.paged_attention", paged_attention)
