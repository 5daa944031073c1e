"""An embedding whose table is quantized unpacks only the rows that it reads."""

from anychip.lowering.ir import packed, tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.ops.dequantize import QuantizedWeight


@rewrites("aten.embedding")
def gather_from_codes(op: Op, b: Builder) -> Value | None:
    table, ids = op.operands[:2]
    if (quantized := QuantizedWeight.of(table)) is None:
        return None
    return tensors.cast(b, packed.embedding(b, ids, quantized, op.result.type), op.result.dtype)
