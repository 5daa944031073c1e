"""A convolution, with any zero padding before it, becomes `anychip.convolution`."""

from anychip.core.dtypes import FLOATS
from anychip.core.program import Derivation
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import sole_producer
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("aten.convolution")
def fuse_convolution(op: Op, b: Builder) -> Value | None:
    x, weight, bias, stride, padding, dilation, transposed, _, groups = op.args
    if x.rank != 4 or x.dtype not in FLOATS or transposed or not weight.type.is_static:
        return None
    if not all(isinstance(number, int) for number in (*stride, *padding, *dilation, groups)):
        return None
    if not weight.weight and (derivation := _rearranged(weight)):  # a convolution in one dimension, or in three
        weight = b.weight(f"{derivation[0]}.2d", derivation[1])
    before = after = tuple(padding)
    pad = x.made_by("aten.constant_pad_nd")
    if pad and pad.args[2] == 0 and len(pad.args[1]) <= 4 and all(isinstance(n, int) and n >= 0 for n in pad.args[1]):
        x, (left, right, top, bottom) = pad.operands[0], [*pad.args[1], 0, 0][:4]
        before, after = (padding[0] + top, padding[1] + left), (padding[0] + bottom, padding[1] + right)
    attributes = {"stride": tuple(stride), "dilation": tuple(dilation), "before": before, "after": after}
    return b.anychip("convolution", x, weight, bias, None, result=op.result.type, groups=groups, **attributes)


def _rearranged(value: Value) -> tuple[str, Derivation] | None:
    """The weight that `value` is the only view of, and how to make `value` from it."""
    if value.weight:
        return (value.weight, value.module.weights[value.weight]) if len(value.users) == 1 else None
    op = sole_producer(value, "aten.unsqueeze", "aten.view", "aten.permute")
    if op is None or (inner := _rearranged(op.operands[0])) is None:
        return None
    (name, derivation), shape = inner, tuple(size for size in value.shape if isinstance(size, int))
    if op.name != "aten.permute":
        return name, derivation.reshaped(*shape)
    return name, Derivation("transpose", derivation.dtype, shape, (derivation,), {"axes": op.args[1]})
