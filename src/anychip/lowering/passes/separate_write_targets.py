"""A constant that is written into is made to depend on a value of its own, which IREE cannot see through.

IREE 3.14 makes such a tensor afresh for each write, then merges the copies again, so that the writes share one buffer.
"""

from anychip.lowering import native, tensors
from anychip.lowering.ir import Op, Value
from anychip.lowering.matching import is_constant
from anychip.lowering.rewriter import Builder, rewrites
from anychip.lowering.shapes import TensorType


@rewrites("aten.index_put", "aten.scatter_reduce.two", "aten.slice_scatter")
def separate_write_targets(op: Op, b: Builder) -> Value | None:
    x, *others = op.operands
    if not is_constant(x):
        return None
    one = native.barrier(b, tensors.full(b, TensorType((), "i32"), 1))
    other = tensors.cast(b, one, x.dtype)
    own = tensors.where(b, tensors.cast(b, one, "bool"), x, other, x.dtype)
    return b.aten(op.name.removeprefix("aten."), own, *others, result=op.result.type)
