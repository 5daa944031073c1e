"""`x * cos + cat(-second half, first half) * sin` becomes `anychip.rotary(x, cos, sin)`, all with four axes."""

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import is_last_axis, sole_producer
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("aten.add.Tensor")
def fuse_rotary(op: Op, b: Builder) -> Value | None:
    terms = [term for side in op.operands[:2] if (term := sole_producer(side, "aten.mul.Tensor"))]
    if len(terms) != 2 or op.args[2] != 1 or op.result.rank != 4:
        return None
    for plain, turned in (terms, terms[::-1]):
        for halves, sin in (turned.operands, turned.operands[::-1]):
            x = _before_turning(halves)
            if x is None or x.type != op.result.type or x not in plain.operands:
                continue
            cos = plain.operands[plain.operands[0] == x]
            if all(table.dtype == x.dtype and table.shape[-1:] == x.shape[-1:] for table in (cos, sin)):
                return b.anychip("rotary", x, *(tensors.with_rank(b, t, 4) for t in (cos, sin)), result=x.type)
    return None


def _before_turning(value: Value) -> Value | None:
    joined = value.made_by("aten.cat")
    if joined is None or len(joined.args[0]) != 2 or not is_last_axis(joined.args[1], value.rank):
        return None
    negated, first = joined.args[0][0].made_by("aten.neg"), joined.args[0][1].made_by("aten.slice.Tensor")
    second = negated and negated.operands[0].made_by("aten.slice.Tensor")
    if first is None or second is None or not isinstance(width := value.shape[-1], int):
        return None
    x = first.operands[0]
    for part, start in ((first, 0), (second, width // 2)):
        source, axis, begin, _, step = part.args
        if (source, begin or 0, step) != (x, start, 1) or not is_last_axis(axis, x.rank):
            return None
    return x if first.result.shape == second.result.shape and x.shape == value.shape else None
