"""The requests for the ops of a generation step."""

from anychip.kernels import sites
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder
from anychip.lowering.requests import Describer, Request, describe, in_place


def _fixed(x: Value, *axes: int) -> list[int]:
    return [size for axis in axes if isinstance(size := x.shape[axis], int)]


def _store_pages(op: Op, b: Builder) -> Request:
    k, v, cache, positions, starts, table = op.operands
    sizes = {"tokens": k.shape[2]}
    buffers = {"k": in_place(b, "k", k, sizes), "v": in_place(b, "v", v, sizes)}
    buffers |= {"positions": positions, "starts": starts, "table": table}
    heads, width = _fixed(k, 1, 3)
    return Request(sites.PageStore(k.dtype, describe(sizes), heads, width), buffers, sizes, cache.type, into=cache)


def _paged_attention(op: Op, b: Builder) -> Request:
    q, cache, positions, starts, table, spans, scale, window, softcap = op.args
    sizes = {"tokens": q.shape[2], "spans": spans.shape[0], "entries": table.shape[0]}
    buffers = {"q": in_place(b, "q", q, sizes), "cache": cache, "positions": positions, "starts": starts}
    shape = q.shape[1], cache.shape[2], q.shape[3]
    site = sites.PagedAttention(q.dtype, describe(sizes), *shape, scale, window, softcap)
    return Request(site, buffers | {"table": table, "span_list": spans}, sizes, op.result.type)


def _sample(op: Op, b: Builder) -> Request:
    logits, settings, edits = op.operands
    sizes, (vocabulary,) = {"rows": logits.shape[0]}, _fixed(logits, 1)
    site = sites.Sampling(logits.dtype, describe(sizes), vocabulary)
    return Request(site, {"logits": logits, "settings": settings, "edits": edits}, sizes, op.result.type)


STEP_REQUESTS: dict[str, tuple[str, Describer]] = {
    "anychip.store_pages": ("cache", _store_pages),
    "anychip.paged_attention": ("attention", _paged_attention),
    "anychip.sample": ("sampling", _sample),
}
