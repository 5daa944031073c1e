"""Hide from torch-mlir 20261001 the constants that it folds wrongly.

It makes a literal of the wrong signedness for a cast to uint8, and divides integers as if they were unsigned.
"""

from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import CASTS, is_constant
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.iree import native


@rewrites(*CASTS, "aten.div.Tensor_mode")
def shield_constants(op: Op, b: Builder) -> Value | None:
    x, *others = op.operands
    if (op.name in CASTS and op.result.dtype != "u8") or not x.type.is_static or not all(map(is_constant, op.operands)):
        return None
    return b.aten(op.name.removeprefix("aten."), native.barrier(b, x), *others, result=op.result.type)
