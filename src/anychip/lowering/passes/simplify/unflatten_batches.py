"""Exporters flatten the batch axes around a product or a transposition. Undoing that uncovers attention."""

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import sole_producer, untransposed
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("aten.view")
def unflatten_batches(op: Op, b: Builder) -> Value | None:
    flat, batch = op.operands[0], op.result.shape[:-2]
    inner = sole_producer(flat, "aten.bmm", "aten.permute")
    if inner is None or flat.rank != 3 or len(batch) < 2 or flat.shape[1:] != op.result.shape[-2:]:
        return None
    if not inner.operands[0].made_by("aten.view"):
        return None

    def unflattened(x: Value) -> Value:
        return tensors.view(b, x, *batch, *x.shape[1:])

    if inner.name == "aten.bmm":
        return b.credit(b.aten("matmul", *map(unflattened, inner.operands), result=op.result.type), inner)
    source = untransposed(flat)
    return source and tensors.transposed(b, unflattened(source))
