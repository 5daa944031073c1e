"""Write the keys and values of a step's tokens into a paged KV cache. `core.paging` describes the operands."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from anychip.core import fp8_cache
from anychip.core.dtypes import to_numpy, to_torch
from anychip.core.paging import FLOAT_CACHE, PAGE
from anychip.kernels import sites
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, torch
from anychip.ops.base.request import Operand, Request, describe, strided

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op

CACHE = f"T[pages, 2, kv, {PAGE}, size]"
INDICES = "i32[tokens], i32[tokens], i32[entries]"


def store_pages(
    k: Tensor, v: Tensor, cache: Tensor, positions: Tensor, starts: Tensor, table: Tensor, fp8: Tensor | None = None
) -> Tensor:
    """The new cache. Compiled code changes the old one in place."""
    _, heads, tokens, size = k.shape
    _, place = places(positions, starts)
    entry = place.div(PAGE, rounding_mode="trunc")
    page, within = table.long().index_select(0, entry), place - entry * PAGE
    if cache_form(fp8) == fp8_cache.IN_FP8:
        given = (to_numpy(x) for x in (page, within, k[0].transpose(0, 1), v[0].transpose(0, 1)))
        fp8_cache.store(stored := to_numpy(cache).copy(), *given)
        return to_torch(stored).to(cache.device)  # type: ignore[no-any-return]
    page = page + 1 if cache_form(fp8) == fp8_cache.STORED_AHEAD else page
    first = page * (2 * heads * PAGE) + within
    rows = ((torch.arange(2 * heads, device=k.device) * PAGE).unsqueeze(1) + first).reshape(2 * heads * tokens)
    both, flat = torch.cat([k, v], 1), cache.reshape(cache.shape[0] * (2 * heads * PAGE), size)
    return flat.index_put((rows,), both.reshape(2 * heads * tokens, size)).reshape(*cache.shape)


def places(positions: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The first slot of each token's sequence, and the token's own, among the rows of all the table's pages."""
    first = starts.long() * PAGE
    return first, first + positions.long()


def cache_form(fp8: Operand) -> Any:
    """The size of the operand `fp8`. Without one, a cache holds floats."""
    return fp8_cache.IN_FLOATS if fp8 is None else fp8.shape[0]


def cache_type(fp8: Operand) -> sites.CacheType:
    return "float" if fp8 is None else "either"


class StorePages(Operator):
    """The operator `anychip.store_pages`."""

    types = f"T[1, kv, tokens, size], T[1, kv, tokens, size], {CACHE}, {INDICES}, i32[_] -> {CACHE}"
    label, strided = "cache", True
    version, later_operands = 2, 1
    fallback_needs = (FLOAT_CACHE,)

    def requests(
        self, op: "Op", k: Operand, v: Operand, cache: Operand, positions: Operand, starts: Operand, table: Operand,
        fp8: Operand = None,
    ) -> Iterator[Request]:  # fmt: skip
        _, heads, tokens, size = k.shape
        sizes = {"tokens": tokens, "fp8": cache_form(fp8)}
        buffers = {"k": strided("k", k, sizes), "v": strided("v", v, sizes)}
        buffers |= {"positions": positions, "starts": starts, "table": table}
        site = sites.PageStore(k.dtype, describe(sizes), heads, size, cache_type(fp8))
        yield Request(site, buffers, sizes, into=cache)

    def expand(self, op: "Op", *operands: Any) -> Any:
        """For floats alone."""
        return super().expand(op, *operands[:6])


STORE_PAGES = StorePages("anychip.store_pages", store_pages)
