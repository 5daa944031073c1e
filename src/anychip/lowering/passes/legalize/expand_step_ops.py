"""The plain form of a generation step's ops, for those that no kernel took.

Every token attends to all the pages in the table, with a mask for its own. Sampling is left to the host.
"""

from anychip.core.paging import PAGE
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.ir.tensors import elementwise


@rewrites("anychip.store_pages", "anychip.paged_attention", "anychip.sample")
def expand_step_ops(op: Op, b: Builder) -> Value:
    if op.name == "anychip.sample":
        return tensors.full(b, op.result.type, 0)
    return _store(b, *op.operands) if op.name == "anychip.store_pages" else _attend(op, b, *op.args)


def _places(b: Builder, positions: Value, starts: Value) -> tuple[Value, Value]:
    """Of each token's sequence and of the token itself, among the rows of all the table's pages."""
    first = elementwise(b, "mul.Scalar", tensors.cast(b, starts, "i64"), PAGE)
    return first, tensors.add(b, first, tensors.cast(b, positions, "i64"))


def _store(b: Builder, k: Value, v: Value, cache: Value, positions: Value, starts: Value, table: Value) -> Value:
    _, heads, tokens, width = k.shape
    assert isinstance(heads, int)
    place = _places(b, positions, starts)[1]
    entry = elementwise(b, "div.Scalar_mode", place, PAGE, "trunc")
    page = b.aten("index_select", tensors.cast(b, table, "i64"), 0, entry, result=entry.type)
    within = elementwise(b, "sub.Tensor", place, elementwise(b, "mul.Scalar", entry, PAGE), 1)
    first = tensors.add(b, elementwise(b, "mul.Scalar", page, 2 * heads * PAGE), within)
    by_head = tensors.unsqueeze(b, elementwise(b, "mul.Scalar", tensors.arange(b, 2 * heads), PAGE), 1)
    rows = tensors.view(b, tensors.add(b, by_head, first), tokens * (2 * heads))
    both = b.aten("cat", [k, v], 1, result=k.type.shaped(1, 2 * heads, tokens, width))
    flat = tensors.view(b, cache, cache.shape[0] * (2 * heads * PAGE), width)
    written = b.aten("index_put", flat, [rows], tensors.view(b, both, rows.shape[0], width), False, result=flat.type)
    return tensors.view(b, written, *cache.shape)


def _attend(
    op: Op, b: Builder, q: Value, cache: Value, positions: Value, starts: Value, table: Value, spans: Value,
    scale: float, window: int, softcap: float,
) -> Value:  # fmt: skip
    heads, width, count = cache.shape[2], cache.shape[4], table.shape[0] * PAGE
    pages = b.aten(
        "index_select",
        cache,
        0,
        tensors.cast(b, table, "i64"),
        result=cache.type.shaped(*table.shape, *cache.shape[1:]),
    )
    k, v = (
        tensors.view(b, tensors.permute(b, tensors.narrow(b, pages, 1, half, 1), 1, 2, 0, 3, 4), 1, heads, count, width)
        for half in range(2)
    )
    first, own = (tensors.unsqueeze(b, x, 1) for x in _places(b, positions, starts))
    first = elementwise(b, "maximum", first, elementwise(b, "add.Scalar", own, 1 - window, 1)) if window else first
    keys = tensors.arange(b, count)
    sides = (elementwise(b, name, keys, x, dtype="bool") for name, x in (("ge.Tensor", first), ("le.Tensor", own)))
    mask = tensors.with_rank(b, elementwise(b, "logical_and", *sides), 4)
    options = {"scale": scale, "softcap": softcap, "causal": False, "empty_rows": "zero"}
    return tensors.permute(b, b.anychip("attention", q, k, v, mask, result=q.type, **options), 0, 2, 1, 3)
