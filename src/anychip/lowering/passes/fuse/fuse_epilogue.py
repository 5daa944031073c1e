"""The bias, activation and residual after a linear layer or a convolution move into it, and cost no pass over memory.

A convolution's activation may also follow its residual, which `residual_first` then says.
"""

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import sole_producer
from anychip.lowering.ir.rewriter import Builder, rewrites

_LINEAR, _CONVOLUTION = "anychip.linear", "anychip.convolution"
ACTIVATIONS = ("aten.relu", "aten.gelu", "aten.silu", "aten.tanh", "anychip.quick_gelu")
_IN_CONVOLUTIONS = ("aten.hardtanh", "aten.hardswish")


@rewrites(*ACTIVATIONS, *_IN_CONVOLUTIONS, "aten.add.Tensor", "aten.view")
def fuse_epilogue(op: Op, b: Builder) -> Value | None:
    if op.name == "aten.add.Tensor":
        x, y, alpha = op.args
        return (_add(op, b, y, x) or _add(op, b, x, y)) if alpha == 1 and x.dtype == y.dtype else None
    if op.name == "aten.view":
        return _view(op, b)
    # A convolution in one dimension ends by dropping its height.
    line = sole_producer(op.operands[0], "aten.select.int")
    layer = sole_producer((line or op).operands[0], _LINEAR, _CONVOLUTION)
    if layer is None or layer.attribute("activation") or (op.name == "aten.hardtanh" and op.args[1:] != [0, 6]):
        return None
    has_residual = layer.args[3] is not None
    if layer.name == _LINEAR and (line or has_residual or op.name in _IN_CONVOLUTIONS):
        return None
    fused = b.amend(layer, *layer.args, activation=activation_of(op), residual_first=has_residual or None)
    return b.aten("select.int", fused, *line.operands[1:], result=op.result.type) if line else fused


def activation_of(op: Op) -> str:
    return "gelu_tanh" if op.args[1:] == ["tanh"] else op.name.partition(".")[2].replace("hardtanh", "relu6")


def _view(op: Op, b: Builder) -> Value | None:
    """A view of the rows alone is done first, which uncovers what follows."""
    linear = sole_producer(op.operands[0], _LINEAR)
    *rows, outputs = op.result.shape or (0,)
    if linear is None or linear.args[3] is not None or outputs != linear.result.shape[-1]:
        return None
    x, weight, bias, _ = linear.args
    return b.amend(linear, tensors.view(b, x, *rows, x.shape[-1]), weight, bias, None, result=op.result.type)


def _add(op: Op, b: Builder, product: Value, other: Value) -> Value | None:
    layer = sole_producer(product, _LINEAR, _CONVOLUTION)
    if layer is None or product.type != op.result.type:
        return None
    x, weight, bias, residual = layer.args
    if residual is not None:
        return None
    if layer.name == _LINEAR and other.shape == weight.shape[:1] and bias is None and not layer.attribute("activation"):
        return b.amend(layer, x, weight, other, None)
    return b.amend(layer, x, weight, bias, other) if other.type == product.type else None
