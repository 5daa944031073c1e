"""A constant that is cast to uint8 is hidden from constant folding.

torch-mlir 20261001 folds the cast into a literal of the wrong signedness, and then rejects it.
"""

from anychip.lowering import native, tensors
from anychip.lowering.ir import Op, Value
from anychip.lowering.matching import CASTS, is_constant
from anychip.lowering.rewriter import Builder, rewrites


@rewrites(*CASTS)
def shield_constant_bytes(op: Op, b: Builder) -> Value | None:
    x = op.operands[0]
    if op.result.dtype != "u8" or not x.type.is_static or not is_constant(x):
        return None
    return tensors.cast(b, native.barrier(b, x), "u8")
