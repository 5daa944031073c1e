"""A mask that hides the keys far behind each query becomes attention's `window`, so that kernels skip those blocks."""

from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.passes.simplify.simplify_mask import conjunction, hides, inequality, joined


@rewrites("anychip.attention")
def find_windows(op: Op, b: Builder) -> Value | None:
    q, k, v, mask = op.args
    if mask is None or mask.dtype != "bool" or op.attribute("window") or not hides(op):
        return None
    terms = conjunction(mask, True)
    for term in terms:
        form = inequality(*term) or {}  # key - query + behind >= 0
        behind = form.pop(0, 0)
        if form == {-1: 1, -2: -1} and 0 <= behind < 2**30 and term[0].shape[-2:] == (q.shape[2], k.shape[2]):
            return b.amend(op, q, k, v, joined(b, [other for other in terms if other != term]), window=behind + 1)
    return None
