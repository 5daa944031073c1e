"""Remove copies and views that change nothing, and merge chains of them, so that patterns are not hidden."""

from anychip.core.shapes import Product, parts
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import CASTS
from anychip.lowering.ir.rewriter import Builder, rewrites

_IDENTITY_IF_SAME_TYPE = ("aten.clone", "aten.alias", "aten.view", "aten.expand", "aten.slice.Tensor", *CASTS)


@rewrites(*_IDENTITY_IF_SAME_TYPE, "aten.permute", "aten.size.int")
def simplify_views(op: Op, b: Builder) -> Value | None:
    x = op.operands[0]
    if op.name == "aten.size.int":  # read off an input instead, so that `x` is not kept alive for its size alone
        given = {dim for argument in op.scopes[-1].arguments if argument.is_tensor for dim in argument.shape}
        dim = x.shape[op.args[1]]
        return b.operand(dim) if x.op and all(Product(1, (name,)) in given for name in parts(dim)[1]) else None
    if op.name == "aten.permute":
        order = [axis % max(x.rank, 1) for axis in op.args[1]]
        if inner := x.made_by("aten.permute"):
            return tensors.permute(b, inner.operands[0], *(inner.args[1][axis] % x.rank for axis in order))
        return x if order == sorted(order) else None
    if x.type == op.result.type:
        return x
    if op.name == "aten.view" and (inner := x.made_by("aten.view")):
        return tensors.view(b, inner.operands[0], *op.result.shape)
    return None
