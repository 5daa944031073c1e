"""Queries that are multiplied by a number before their heads are split leave that number to attention's `scale`."""

import math

from anychip.lowering import tensors
from anychip.lowering.ir import Op, Value
from anychip.lowering.matching import sole_producer
from anychip.lowering.rewriter import Builder, rewrites


@rewrites("anychip.attention")
def fold_query_scale(op: Op, b: Builder) -> Value | None:
    (q, *others), moves = op.args, list[Op]()
    while move := sole_producer(q, "aten.view", "aten.permute"):
        q, moves = move.operands[0], [move, *moves]
    scaling = sole_producer(q, "aten.mul.Scalar")
    if scaling is None or not isinstance(factor := scaling.args[1], float) or not 0 < factor < math.inf:
        return None
    if (q := scaling.operands[0]).dtype != op.result.dtype:
        return None
    for move in moves:
        q = tensors.view(b, q, *move.result.shape) if move.name == "aten.view" else tensors.permute(b, q, *move.args[1])
    return b.amend(op, q, *others, scale=op.attribute("scale") * factor)
