"""A loop with a condition carries its own counter, and tests its limit in that condition.

torch-mlir 20261001 knows two kinds of loop. If the first condition is the constant true, it ignores the later ones.
Otherwise it ignores the limit, and has no counter.
"""

from anychip.lowering.ir import loops
from anychip.lowering.ir.graph import LOOP, Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass


def _lower(op: Op, b: Builder) -> list[Value] | None:
    end = op.blocks[0].terminator
    if op.args[1] is True and end.args[0] is True:
        return None
    limit, first = op.operands[:2]
    hidden = b.create("util.optimization_barrier", [_goes_on(b, first, 0, limit)], ["i1"])  # or it might fold to true
    loop = loops.with_counter(b, op, _torch_bool(b, hidden[0]))
    inside = Builder(end)
    count = inside.aten("add.int", loop.blocks[0].arguments[-1], 1, result="!torch.int")
    later, *carried = end.operands
    loops.end_turn(loop, _torch_bool(inside, _goes_on(inside, later, count, limit)), [*carried, count])
    return loop.results[:-1]


def _goes_on(b: Builder, condition: Value, count: Value | int, limit: Value) -> Value:
    sides = condition, b.aten("lt.int", count, limit, result="!torch.bool")
    return b.create("arith.andi", [b.create("torch_c.to_i1", [side], ["i1"])[0] for side in sides], ["i1"])[0]


def _torch_bool(b: Builder, bit: Value) -> Value:
    return b.create("torch_c.from_i1", [bit], ["!torch.bool"])[0]


lower_while_loops = Pass("lower_while_loops", frozenset({LOOP}), _lower, once=True)
