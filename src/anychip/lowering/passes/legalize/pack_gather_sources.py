"""A gather's source is copied first if its last axis has gaps, as in `x[:, ::2]`, which IREE 3.14 cannot compile."""

from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.iree import native

_CUTS = ("aten.slice.Tensor", "aten.select.int")


@rewrites("aten.gather", "aten.index.Tensor", "aten.embedding")
def pack_gather_sources(op: Op, b: Builder) -> Value | None:
    x, *others = op.operands
    if not _has_gaps(x):
        return None
    return b.aten(op.name.removeprefix("aten."), native.barrier(b, x), *others, result=op.result.type)


def _has_gaps(x: Value) -> bool:
    while op := x.made_by(*_CUTS, "aten.permute", "aten.view", "aten.unsqueeze", "aten.clone", "aten.alias"):
        x = op.operands[0]
        if op.name in _CUTS and op.args[1] in (-1, x.rank - 1) and op.args[4:] != [1]:
            return True
    return False
