"""An RMS norm of each head moves into the rotary embedding that follows it, which reads a projection in place."""

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import sole_producer
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("anychip.rotary")
def fuse_head_norm(op: Op, b: Builder) -> Value | None:
    normed, cos, sin = op.operands
    permute = normed.made_by("aten.permute")
    order = [axis % 4 for axis in permute.args[1]] if permute else range(4)
    norm = sole_producer(permute.operands[0] if permute else normed, "anychip.norm")
    if norm is None or norm.attribute("centered") or len(normed.users) > 1 or order[3] != 3:
        return None
    x, weight, bias = norm.args
    if weight is None or bias is not None or (x.dtype, weight.dtype) != (normed.dtype, "f32"):
        return None
    operands = tensors.permute(b, x, *order), cos, sin, weight
    return b.anychip("normed_rotary", *operands, result=op.result.type, epsilon=norm.attribute("epsilon"))
