"""Attention reads shared key and value heads itself, so the model's copies of them can go."""

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("anychip.attention")
def group_heads(op: Op, b: Builder) -> Value | None:
    q, k, v, mask = op.args
    k, v = _before_repetition(b, k), _before_repetition(b, v)
    if k is None or v is None or k.shape[1] != v.shape[1]:
        return None
    return b.amend(op, q, k, v, mask)


def _before_repetition(b: Builder, x: Value) -> Value | None:
    """Matches [batch, heads, 1, length, size], expanded along the third axis and merged into the second."""
    merge = x.made_by("aten.view")
    repeat = merge.operands[0].made_by("aten.expand") if merge else None
    if repeat is None or repeat.result.rank != 5:
        return None
    batch, heads, _, *tail = repeat.result.shape
    source = repeat.operands[0]
    if source.shape != (batch, heads, 1, *tail) or (x.shape[0], *x.shape[2:]) != (batch, *tail):
        return None
    inserted = source.made_by("aten.unsqueeze")
    if inserted and inserted.operands[0].shape == (batch, heads, *tail):
        return inserted.operands[0]
    return tensors.view(b, source, batch, heads, *tail)
