"""Activations that torch-mlir 20261001 lacks, or writes out so as to lose a NaN or to need a `tanh` of exactly -1."""

import math

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.ir.tensors import elementwise


@rewrites("aten.hardtanh", "aten.hardswish", "aten.gelu")
def expand_activations(op: Op, b: Builder) -> Value | None:
    if op.args[1:] == ["none"]:
        return None
    x = tensors.cast(b, op.operands[0], "f64" if op.result.dtype == "f64" else "f32")
    if op.name == "aten.hardtanh":
        return tensors.cast(b, _clamp(b, x, *op.args[1:]), op.result.dtype)
    if op.name == "aten.hardswish":
        share = elementwise(b, "div.Scalar", _clamp(b, elementwise(b, "add.Scalar", x, 3.0, 1), 0, 6), 6.0)
    else:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        slope = 2 * math.sqrt(2 / math.pi)
        square = elementwise(b, "mul.Scalar", elementwise(b, "mul.Tensor", x, x), 0.044715 * slope)
        share = elementwise(
            b, "sigmoid", elementwise(b, "mul.Tensor", x, elementwise(b, "add.Scalar", square, slope, 1))
        )
    return tensors.cast(b, elementwise(b, "mul.Tensor", x, share), op.result.dtype)


def _clamp(b: Builder, x: Value, minimum: float, maximum: float) -> Value:
    for beyond, limit in (("lt.Scalar", float(minimum)), ("gt.Scalar", float(maximum))):
        x = tensors.where(b, elementwise(b, beyond, x, limit, dtype="bool"), limit, x, x.dtype)
    return x
