"""`activation(gate(x)) * up(x)` becomes one `gated` linear layer, whose weight is the gate's and then the other's."""

from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import sole_producer
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.passes.fuse.join_projections import concatenated, kind, owns_weights


@rewrites("aten.mul.Tensor")
def fuse_gates(op: Op, b: Builder) -> Value | None:
    layers = [layer for side in op.operands if (layer := sole_producer(side, "anychip.linear"))]
    if len(layers) != 2 or not all(owns_weights(layer) and not layer.attribute("gated") for layer in layers):
        return None
    gate, up = sorted(layers, key=lambda layer: not layer.attribute("activation"))
    (x, weight, bias, residual), (other_x, other_weight, other_bias, other_residual) = gate.args, up.args
    if not gate.attribute("activation") or up.attribute("activation") or residual or other_residual:
        return None
    if x != other_x or weight.type != other_weight.type or kind(gate) != kind(up) or bool(bias) != bool(other_bias):
        return None
    biases = bias and concatenated(b, [bias, other_bias])
    return b.amend(gate, x, concatenated(b, [weight, other_weight]), biases, None, gated=True)
