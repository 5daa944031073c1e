"""A tensor that is scattered into itself is read through a barrier.

With dynamic sizes, IREE 3.14 merges the two operands into one that is read-only, and then cannot compile the write.
"""

from anychip.lowering.ir import Op, Value
from anychip.lowering.native import barrier
from anychip.lowering.rewriter import Builder, rewrites


def _viewed(x: Value) -> Value:
    while view := x.made_by("aten.view", "aten.expand", "aten.unsqueeze"):
        x = view.operands[0]
    return x


@rewrites("aten.index_put", "aten.scatter_reduce.two")
def separate_scattered_values(op: Op, b: Builder) -> Value | None:
    operands, position = op.operands, 2 if op.name == "aten.index_put" else 3
    if _viewed(operands[position]) != _viewed(operands[0]):
        return None
    operands[position] = barrier(b, operands[position])
    return b.aten(op.name.removeprefix("aten."), *operands, result=op.result.type)
