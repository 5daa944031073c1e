"""Attention of a step's tokens to a paged KV cache. `core.paging` and `sites.PagedAttention` describe the operands."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from anychip.core import fp8_cache
from anychip.core.dtypes import to_numpy, to_torch
from anychip.core.paging import FLOAT_CACHE, PAGE, ZEROED_CACHE
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, torch
from anychip.ops.base.request import Operand, Request, describe, strided
from anychip.ops.store_pages import CACHE, INDICES, cache_form, cache_type, places

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


def paged_attention(
    q: Tensor, cache: Tensor, positions: Tensor, starts: Tensor, table: Tensor, spans: Tensor,
    scale: float, window: int, softcap: float,
    ends: Tensor | None = None, sinks: Tensor | None = None, bias: Tensor | None = None, fp8: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Attention through the block table.

    Every token attends to all the pages in the table, with a mask for its own. Only kernels need the `spans`.
    """
    (_, heads, tokens, size), kv_heads, count = q.shape, cache.shape[2], table.shape[0] * PAGE
    wide = torch.float64 if q.dtype == torch.float64 else torch.float32
    if cache_form(fp8) == fp8_cache.IN_FP8:
        cache = to_torch(fp8_cache.dequantize(to_numpy(cache))).to(q.device)
    pages = cache.index_select(0, table.long()).to(wide)
    k, v = (half.permute(1, 2, 0, 3, 4).reshape(1, kv_heads, count, size) for half in pages.chunk(2, 1))
    if kv_heads != heads:
        k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    scores = q.to(wide) @ k.mT * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    first, own = (x.unsqueeze(1) for x in places(positions, starts))
    keys = torch.arange(count, device=q.device)
    if bias is not None:
        distances = (own - keys).clamp(min=0).reshape(tokens * count)
        distances = torch.where(distances < bias.shape[1], distances, bias.shape[1] - 1)
        scores = scores + bias.to(wide).index_select(1, distances).reshape(1, heads, tokens, count)
    last = own if ends is None else torch.maximum(own, first + ends.long().unsqueeze(1) - 1)
    if window:
        first = torch.maximum(first, own + (1 - window))
    scores = torch.where((keys >= first) & (keys <= last), scores, -math.inf)

    peak = scores.amax(-1, keepdim=True)
    sink = None if sinks is None else sinks.to(wide).reshape(1, heads, 1, 1)
    peak = peak if sink is None else torch.maximum(peak, sink)
    peak = torch.where(peak == -math.inf, 0.0, peak)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    total = total if sink is None else total + (sink - peak).exp()
    return (weights @ v / torch.where(total == 0.0, 1.0, total)).to(q.dtype).permute(0, 2, 1, 3)


class PagedAttention(Operator):
    """The operator `anychip.paged_attention`."""

    types = (
        f"T[1, heads, tokens, size], {CACHE}, {INDICES}, i32[_, 2], i32[tokens], T[heads], T[heads, _], i32[_]"
        " -> T[1, tokens, heads, size]"
    )
    label, strided = "attention", True
    version, later_operands = 2, 4
    # It reads the rows that no token has written, and zero times NaN is NaN.
    fallback_needs = (ZEROED_CACHE, FLOAT_CACHE)

    def requests(
        self, op: "Op", q: Operand, cache: Operand, positions: Operand, starts: Operand, table: Operand, spans: Operand,
        scale: float, window: int, softcap: float, ends: Operand = None, sinks: Operand = None, bias: Operand = None,
        fp8: Operand = None,
    ) -> Iterator[Request | Declined]:  # fmt: skip
        _, heads, tokens, size = q.shape
        distances = 0 if bias is None else bias.shape[1]
        if not isinstance(distances, int):
            yield Declined("the length of its bias is dynamic")
            return
        sizes = {"tokens": tokens, "spans": spans.shape[0], "entries": table.shape[0], "fp8": cache_form(fp8)}
        buffers = {"q": strided("q", q, sizes), "cache": cache, "positions": positions, "starts": starts}
        buffers |= {"table": table, "span_list": spans, "ends": ends, "sinks": sinks, "bias": bias}
        site = sites.PagedAttention(
            q.dtype, describe(sizes), heads, cache.shape[2], size, scale, window, softcap,
            ends=ends is not None, sinks=sinks is not None, distances=distances, cache=cache_type(fp8),
        )  # fmt: skip
        yield Request(site, buffers, sizes)

    def expand(self, op: "Op", *operands: Any) -> Any:
        """For floats alone."""
        return super().expand(op, *operands[:12])


PAGED_ATTENTION = PagedAttention("anychip.paged_attention", paged_attention)
