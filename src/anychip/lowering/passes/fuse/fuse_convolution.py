"""A convolution, with any zero padding before it, becomes `anychip.convolution`."""

from anychip.core.dtypes import FLOATS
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
    line = sole_producer(weight, "aten.unsqueeze")  # a convolution in one dimension
    if line and (name := line.operands[0].weight) and len(line.operands[0].users) == 1:
        weight = b.weight(f"{name}.2d", b.module.weights[name].reshaped(*weight.shape))
    before = after = tuple(padding)
    pad = x.made_by("aten.constant_pad_nd")
    if pad and pad.args[2] == 0 and len(pad.args[1]) <= 4 and all(isinstance(n, int) and n >= 0 for n in pad.args[1]):
        x, (left, right, top, bottom) = pad.operands[0], [*pad.args[1], 0, 0][:4]
        before, after = (padding[0] + top, padding[1] + left), (padding[0] + bottom, padding[1] + right)
    attributes = {"stride": tuple(stride), "dilation": tuple(dilation), "before": before, "after": after}
    return b.anychip("convolution", x, weight, bias, None, result=op.result.type, groups=groups, **attributes)
