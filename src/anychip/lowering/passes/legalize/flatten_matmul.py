"""`matmul` becomes `mm` or `bmm`. torch-mlir's own lowering fails on batch axes that are both dynamic and broadcast."""

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("aten.matmul", "aten.linear")
def flatten_matmul(op: Op, b: Builder) -> Value:
    x, y = op.operands[:2]
    bias = op.args[2] if op.name == "aten.linear" else None
    if y.rank == 1:
        y = tensors.unsqueeze(b, y, 1)
    elif op.name == "aten.linear":
        y = tensors.transposed(b, y)
    result = tensors.view(b, tensors.batched_matmul(b, tensors.with_rank(b, x, 2), y), *op.result.shape)
    return result if bias is None else tensors.add(b, result, bias)
