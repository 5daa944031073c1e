"""A product with one matrix becomes `anychip.linear(x, weight, bias, residual)`. The weight is [outputs, inputs]."""

from anychip.core.dtypes import FLOATS
from anychip.core.program import Derivation
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import untransposed
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("aten.linear", "aten.matmul", "aten.mm", "aten.addmm", "aten.bmm")
def fuse_linear(op: Op, b: Builder) -> Value | None:
    if op.name == "aten.addmm":
        bias, x, matrix, beta, alpha = op.args
        if (beta, alpha) != (1, 1):
            return None
    else:
        x, matrix, bias = [*op.args, None][:3]
    if op.name == "aten.bmm" and (repeated := matrix.made_by("aten.expand")):
        matrix = repeated.operands[0] if repeated.operands[0].shape == matrix.shape[1:] else matrix
    if matrix.rank != 2 or x.dtype not in FLOATS:
        return None
    if not matrix.type.is_static:  # which only the kernels for batched products take
        if op.name not in ("aten.linear", "aten.addmm"):
            return None
        right = tensors.transposed(b, matrix) if op.name == "aten.linear" else matrix
        product = b.aten("matmul", x, right, result=op.result.type)
        return product if bias is None else tensors.add(b, product, bias)
    weight = matrix if op.name == "aten.linear" else _transposed(b, matrix)
    if bias is None or bias.shape == weight.shape[:1]:
        return b.anychip("linear", x, weight, bias, None, result=op.result.type)
    return tensors.add(b, b.anychip("linear", x, weight, None, None, result=op.result.type), bias)


def _transposed(b: Builder, matrix: Value) -> Value:
    if original := untransposed(matrix):
        return original
    if matrix.weight is None or matrix.weight in b.module.verbatim:
        return tensors.transposed(b, matrix)
    derivation = b.module.weights[matrix.weight]
    return b.weight(
        f"{matrix.weight}.T", Derivation("transpose", derivation.dtype, derivation.shape[::-1], (derivation,))
    )
