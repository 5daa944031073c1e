"""Write the keys and values of a step's tokens into a paged KV cache. `core.paging` describes the operands."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anychip.core.paging import PAGE
from anychip.kernels import sites
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, torch
from anychip.ops.base.request import Operand, Request, describe, strided

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op

CACHE = f"T[pages, 2, kv, {PAGE}, size]"
INDICES = "i32[tokens], i32[tokens], i32[entries]"


def store_pages(k: Tensor, v: Tensor, cache: Tensor, positions: Tensor, starts: Tensor, table: Tensor) -> Tensor:
    """The new cache. Compiled code changes the old one in place."""
    _, heads, tokens, size = k.shape
    _, place = places(positions, starts)
    entry = place.div(PAGE, rounding_mode="trunc")
    page, within = table.long().index_select(0, entry), place - entry * PAGE
    first = page * (2 * heads * PAGE) + within
    rows = ((torch.arange(2 * heads, device=k.device) * PAGE).unsqueeze(1) + first).reshape(2 * heads * tokens)
    both, flat = torch.cat([k, v], 1), cache.reshape(cache.shape[0] * (2 * heads * PAGE), size)
    return flat.index_put((rows,), both.reshape(2 * heads * tokens, size)).reshape(*cache.shape)


def places(positions: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The first slot of each token's sequence, and the token's own, among the rows of all the table's pages."""
    first = starts.long() * PAGE
    return first, first + positions.long()


class StorePages(Operator):
    """The operator `anychip.store_pages`."""

    types = f"T[1, kv, tokens, size], T[1, kv, tokens, size], {CACHE}, {INDICES} -> {CACHE}"
    label, strided = "cache", True

    def requests(
        self, op: "Op", k: Operand, v: Operand, cache: Operand, positions: Operand, starts: Operand, table: Operand
    ) -> Iterator[Request]:
        _, heads, tokens, size = k.shape
        sizes = {"tokens": tokens}
        buffers = {"k": strided("k", k, sizes), "v": strided("v", v, sizes)}
        buffers |= {"positions": positions, "starts": starts, "table": table}
        yield Request(sites.PageStore(k.dtype, describe(sizes), heads, size), buffers, sizes, into=cache)


STORE_PAGES = StorePages("anychip.store_pages", store_pages)
