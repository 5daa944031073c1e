"""`activation(gate(x)) * up(x)` becomes one `gated` linear layer, whose weight is the gate's and then the other's.

So does a layer of which one half is the gate for the other.
"""

from anychip.core.program import Derivation
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import sole_producer
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.passes.fuse.fuse_epilogue import ACTIVATIONS, activation_of
from anychip.lowering.passes.fuse.join_projections import concatenated, kind, owns_weights


@rewrites("aten.mul.Tensor")
def fuse_gates(op: Op, b: Builder) -> Value | None:
    x, y = op.operands
    return _of_two_layers(op, b) or _of_halves(b, x, y) or _of_halves(b, y, x)


def _of_halves(b: Builder, activated: Value, other: Value) -> Value | None:
    activation = sole_producer(activated, *ACTIVATIONS)
    gate, up = (sole_producer(x, "aten.slice.Tensor") for x in (activation and activation.operands[0], other))
    if not (activation and gate and up) or (both := gate.operands[0]) != up.operands[0] or len(both.users) != 2:
        return None
    layer, width = both.made_by("anychip.linear"), other.shape[-1]
    if (
        not layer
        or layer.block != up.block
        or layer.attribute("activation")
        or layer.args[3]
        or not owns_weights(layer)
    ):
        return None
    if (
        both.shape != (*other.shape[:-1], 2 * width)
        or activated.type != other.type
        or {gate.args[4], up.args[4]} != {1}
    ):
        return None
    x, *weights, _ = layer.args
    if (starts := (gate.args[2], up.args[2])) == (width, 0):
        if any(name in b.module.frozen for name in b.module.weights[weights[0].weight].source_names()):
            return None
        weights = [each and _swapped(b, each) for each in weights]
    elif starts != (0, width):
        return None
    return b.amend(layer, x, *weights, None, result=other.type, activation=activation_of(activation), gated=True)


def _swapped(b: Builder, weight: Value) -> Value:
    old = b.module.weights[str(weight.weight)]
    return b.weight(f"{weight.weight}+swapped", Derivation("swap_halves", old.dtype, old.shape, (old,)))


def _of_two_layers(op: Op, b: Builder) -> Value | None:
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
