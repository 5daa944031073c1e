"""Queries or keys that are multiplied by a number leave that number to attention's `scale`."""

import math

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import sole_producer
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("anychip.attention")
def fold_score_scale(op: Op, b: Builder) -> Value | None:
    operands = op.args
    for position in (0, 1):
        if found := _unscaled(b, operands[position]):
            operands[position], factor = found
            return b.amend(op, *operands, scale=op.attribute("scale") * factor)
    return None


def _unscaled(b: Builder, scaled: Value) -> tuple[Value, float] | None:
    x, moves = scaled, list[Op]()
    while move := sole_producer(x, "aten.view", "aten.permute"):
        x, moves = move.operands[0], [move, *moves]
    scaling = sole_producer(x, "aten.mul.Scalar")
    if scaling is None or not isinstance(factor := scaling.args[1], float) or not 0 < factor < math.inf:
        return None
    if (x := scaling.operands[0]).dtype != scaled.dtype:
        return None
    for move in moves:
        x = tensors.view(b, x, *move.result.shape) if move.name == "aten.view" else tensors.permute(b, x, *move.args[1])
    return x, factor
