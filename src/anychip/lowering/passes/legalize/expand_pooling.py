"""A pooling that no kernel took becomes the greatest or the mean of shifted slices. torch-mlir's own drops NaNs."""

import functools
import itertools
import math

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.ir.sliding import POOLINGS, Sliding
from anychip.lowering.ir.tensors import elementwise

_END = 2**63 - 1


@rewrites(*POOLINGS)
def expand_pooling(op: Op, b: Builder) -> Value:
    sliding, greatest = Sliding.of(op), "max" in op.name
    x = sliding.padded(b, tensors.cast(b, op.operands[0], "f32"), -math.inf if greatest else 0.0)

    def shifted(taps: tuple[int, ...]) -> Value:
        part = x
        for axis, tap in enumerate(taps):
            start, end = (n * sliding.dilation[axis] for n in (tap, tap + 1 - sliding.taps[axis]))
            kind = part.type.shaped(*op.result.shape[: axis + 3], *part.shape[axis + 3 :])
            part = b.aten("slice.Tensor", part, axis + 2, start, end or _END, sliding.stride[axis], result=kind)
        return part

    def combine(total: Value, part: Value) -> Value:
        if not greatest:
            return tensors.add(b, total, part)
        wins = (
            elementwise(b, name, part, other, dtype="bool")
            for name, other in (("gt.Tensor", total), ("ne.Tensor", part))
        )
        return tensors.where(b, elementwise(b, "logical_or", *wins), part, total, "f32")

    total = functools.reduce(combine, map(shifted, itertools.product(*map(range, sliding.taps))))
    total = total if greatest else elementwise(b, "div.Scalar", total, float(math.prod(sliding.taps)))
    return tensors.cast(b, total, op.result.dtype)
