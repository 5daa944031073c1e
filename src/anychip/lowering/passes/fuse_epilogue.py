"""The bias, activation and residual after an `anychip.linear` move into it, and cost no pass over memory."""

from anychip.lowering import tensors
from anychip.lowering.ir import Op, Value
from anychip.lowering.matching import sole_producer
from anychip.lowering.rewriter import Builder, rewrites

_ACTIVATIONS = ("aten.relu", "aten.gelu", "aten.silu", "aten.tanh")


@rewrites(*_ACTIVATIONS, "aten.add.Tensor", "aten.view")
def fuse_epilogue(op: Op, b: Builder) -> Value | None:
    if op.name == "aten.add.Tensor":
        x, y, alpha = op.args
        return (_add(op, b, x, y) or _add(op, b, y, x)) if alpha == 1 and x.dtype == y.dtype else None
    linear = sole_producer(op.operands[0], "anychip.linear")
    if linear is None or linear.args[3] is not None:
        return None
    x, weight, bias, _ = linear.args
    if op.name == "aten.view":  # of the rows alone: done first, it uncovers what follows
        *rows, outputs = op.result.shape or (0,)
        if outputs != weight.shape[0]:
            return None
        return b.amend(linear, tensors.view(b, x, *rows, x.shape[-1]), weight, bias, None, result=op.result.type)
    if linear.attribute("activation"):
        return None
    activation = "gelu_tanh" if op.args[1:] == ["tanh"] else op.name.removeprefix("aten.")
    return b.amend(linear, x, weight, bias, None, activation=activation)


def _add(op: Op, b: Builder, product: Value, other: Value) -> Value | None:
    linear = sole_producer(product, "anychip.linear")
    if linear is None or product.type != op.result.type:
        return None
    x, weight, bias, residual = linear.args
    if residual is not None:
        return None
    if other.shape == weight.shape[:1] and bias is None and not linear.attribute("activation"):
        return b.amend(linear, x, weight, other, None)
    return b.amend(linear, x, weight, bias, other) if other.type == product.type else None
