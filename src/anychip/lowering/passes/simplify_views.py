"""Remove copies and views that change nothing, and merge chains of them, so that patterns are not hidden."""

from anychip.lowering import tensors
from anychip.lowering.ir import Op, Value
from anychip.lowering.matching import CASTS
from anychip.lowering.rewriter import Builder, rewrites

_IDENTITY_IF_SAME_TYPE = ("aten.clone", "aten.alias", "aten.view", "aten.expand", "aten.slice.Tensor", *CASTS)


@rewrites(*_IDENTITY_IF_SAME_TYPE, "aten.permute")
def simplify_views(op: Op, b: Builder) -> Value | None:
    x = op.operands[0]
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
