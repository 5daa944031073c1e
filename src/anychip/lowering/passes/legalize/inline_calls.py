"""A call becomes a copy of its function's ops.

IREE inlines every function anyway. Done first, that lets kernels and workarounds see what IREE will see: which
argument is a weight, which is a slice, and which comes from a reduction.
"""

from anychip.lowering.ir.graph import CALL, Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites(CALL)
def inline_calls(op: Op, b: Builder) -> list[Value] | None:
    if op.callee is None:
        return None
    return b.inline(op.callee, op.operands, [result.type if result.is_tensor else None for result in op.results])
