"""The experts' weight, which has an axis for them, becomes one matrix, which can then be packed and quantized."""

from anychip.core.program import Derivation
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import untransposed
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.ops.grouped_linear import GROUPED_LINEAR


@rewrites(GROUPED_LINEAR.name)
def stack_experts(op: Op, b: Builder) -> Value | None:
    x, matrix, *others = op.args
    if (view := matrix.made_by("aten.view")) is None or (tensor := view.operands[0]).rank != 3:
        return None
    is_transposed = False
    while not tensor.weight:
        if copy := tensor.made_by("aten.clone", "aten.alias"):
            tensor = copy.operands[0]
        elif original := untransposed(tensor):
            tensor, is_transposed = original, not is_transposed
        else:
            return None
    derivation = b.module.weights[tensor.weight]
    if is_transposed:
        experts, inputs, outputs = derivation.shape
        shape = experts, outputs, inputs
        derivation = Derivation("transpose", derivation.dtype, shape, (derivation,), {"axes": [0, 2, 1]})
    return b.amend(op, x, b.weight(f"{tensor.weight}.rows", derivation.reshaped(*matrix.shape)), *others)
