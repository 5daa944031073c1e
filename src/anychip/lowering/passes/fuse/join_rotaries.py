"""The rotary embeddings of queries and keys become one launch, where those lie side by side in a joined projection."""

from anychip.lowering.ir import strides, tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites

_STRIDED = {"anychip.attention", "anychip.paged_attention", "anychip.store_pages"}  # which read a slice in place


@rewrites("anychip.rotary")
def join_rotaries(op: Op, b: Builder) -> Value | None:
    if (own := _columns(op)) is None:
        return None
    (x, cos, sin), (base, start, end) = op.operands, own
    partners = (each for each in cos.users if each.name == op.name and each.block == op.block and op.precedes(each))
    other = next((each for each in partners if (_columns(each) or ())[:2] == (base, end)), None)
    if other is None or other.operands[1:] != op.operands[1:] or other.result.shape[3] != x.shape[3]:
        return None
    (batch, heads, rows, size), more = x.shape, other.result.shape[1]
    assert isinstance(heads, int) and isinstance(size, int) and isinstance(more, int)
    columns = tensors.narrow(b, base, 2, start, (heads + more) * size)
    both = tensors.permute(b, tensors.view(b, columns, batch, rows, heads + more, size), 0, 2, 1, 3)
    joined = b.amend(op, both, cos, sin, result=both.type)
    b.replace(other, b.credit(tensors.narrow(b, joined, 1, heads, more), other))
    return tensors.narrow(b, joined, 1, 0, heads)


def _columns(op: Op) -> tuple[Value, int, int] | None:
    """The [batch, rows, width] tensor that its heads are neighbouring columns of, with their first and their end."""
    x, cos, sin = op.operands
    (batch, heads, rows, size), window = x.shape, strides.window(x)
    if not (isinstance(heads, int) and isinstance(size, int) and isinstance(window.offset, int)):
        return None
    if window.base.rank != 3 or window.base.shape[:2] != (batch, rows) or (cos.shape[1], sin.shape[1]) != (1, 1):
        return None
    (*outer, _), width, end = strides.dense(window.base).strides, window.base.shape[2], window.offset + heads * size
    steps = zip(x.shape, window.strides, (outer[0], size, outer[1], 1), strict=True)
    if not isinstance(width, int) or end > width or any(n != 1 and found != wanted for n, found, wanted in steps):
        return None
    return (window.base, window.offset, end) if all(user.name in _STRIDED for user in op.result.users) else None
