"""f16 and bf16 ops that no kernel took are computed in f32, and rounded once, as PyTorch does.

Left alone, torch-mlir rounds every step and every partial sum, and a scalar operand may overflow.
"""

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites

_NAMES = (
    "add.Scalar sub.Scalar mul.Scalar div.Scalar add.Tensor sub.Tensor pow.Tensor_Scalar reciprocal sqrt rsqrt"
    " exp expm1 log log2 log10 log1p sin cos tan tanh erf sigmoid silu gelu _softmax mean.dim addmm convolution"
)


@rewrites(*(f"aten.{name}" for name in _NAMES.split()))
def widen_narrow_floats(op: Op, b: Builder) -> Value | None:
    if op.result.dtype not in ("f16", "bf16") or (
        op.name in ("aten.add.Tensor", "aten.sub.Tensor") and op.args[2] == 1
    ):
        return None
    operands = [tensors.cast(b, x, "f32") if x.is_tensor else x for x in op.operands]
    wide = b.aten(op.name.removeprefix("aten."), *operands, result=op.result.type.of("f32"))
    return tensors.cast(b, wide, op.result.dtype)
