"""A constant that is written into is made to depend on a value of its own, which IREE cannot see through.

IREE 3.14 makes such a tensor afresh for each write, then merges the copies again, so that the writes share one buffer.
"""

from anychip.lowering import native, tensors
from anychip.lowering.ir import Op, Value
from anychip.lowering.matching import ELEMENTWISE, is_constant
from anychip.lowering.rewriter import Builder, Pass
from anychip.lowering.shapes import TensorType


def _may_fold(x: Value) -> bool:
    """As `where(mask, 0, zeros)` does, and integers times zero."""
    while view := x.made_by("aten.view", "aten.expand", "aten.permute", "aten.unsqueeze"):
        x = view.operands[0]
    return is_constant(x) or x.made_by(*ELEMENTWISE) is not None


def _separate(op: Op, b: Builder) -> Value | None:
    x, *others = op.operands
    if not _may_fold(x):
        return None
    one = native.barrier(b, tensors.full(b, TensorType((), "i32"), 1))
    other = tensors.cast(b, one, x.dtype)
    own = tensors.where(b, tensors.cast(b, one, "bool"), x, other, x.dtype)
    return b.aten(op.name.removeprefix("aten."), own, *others, result=op.result.type)


_WRITES = frozenset({"aten.index_put", "aten.scatter_reduce.two", "aten.slice_scatter"})
separate_write_targets = Pass("separate_write_targets", _WRITES, _separate, once=True)
