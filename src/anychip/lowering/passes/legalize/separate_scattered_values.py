"""Barriers keep a scatter's target, values and result as whole tensors of their own.

IREE 3.14 can only compile a scatter that writes one whole operand in place. It still fuses a slice before it, or a
padding after it, into the same dispatch. And if the values turn out to be the target or a slice of it, it takes the
two for one operand: it then crashes on a result that nothing writes, or reshapes the values as if they were the target.
"""

from collections.abc import Hashable

from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import ELEMENTWISE
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.iree.native import barrier

# IREE may fold these away.
_VIEWS = tuple(f"aten.{name}" for name in ("view", "expand", "unsqueeze", "permute", "clone", "alias"))
_CUTS = ("aten.slice.Tensor", "aten.select.int")
_INSERTS = ("aten.slice_scatter", "aten.select_scatter", "aten.constant_pad_nd", "aten.cat")
_FOLDABLE = frozenset({*_VIEWS, *_CUTS, *_INSERTS, *ELEMENTWISE, "aten.squeeze.dim", "aten.squeeze.dims", "aten.flip"})


def _viewed(x: Value) -> Value:
    while view := x.made_by(*_VIEWS):
        x = view.operands[0]
    return x


def _sources(x: Value) -> set[Hashable]:
    """The tensors that `x` may be a part of, once IREE has folded ops that change nothing and merged equal ones."""
    found, pending, seen = set[Hashable](), [x], {x}
    for value in pending:
        op = value.op
        if op is not None and (op.name in _FOLDABLE or op.name == "prim.ListConstruct"):
            pending += (new := set(op.operands) - seen)
            seen |= new
        elif value.is_tensor and value.rank:
            mergeable = op is not None and op.name.startswith(("aten.", "vtensor."))
            found.add((op.name, value.raw.type) if op and mergeable else value.weight or value)
    return found


def _is_inserted(x: Value) -> bool:
    lists = (user.result for user in x.users if user.name == "prim.ListConstruct")
    views = (user.result for user in x.users if user.name in _VIEWS)
    return any(user.name in _INSERTS for user in x.users) or any(map(_is_inserted, (*lists, *views)))


@rewrites("aten.index_put", "aten.scatter_reduce.two")
def separate_scattered_values(op: Op, b: Builder) -> Value | None:
    operands, values = op.operands, 2 if op.name == "aten.index_put" else 3
    target, inserted = _viewed(operands[0]), _is_inserted(op.result)
    hidden = [0] if target.made_by(*_CUTS) else [values] if _sources(operands[values]) & _sources(target) else []
    if not hidden and not inserted:
        return None
    for position in hidden:
        operands[position] = barrier(b, operands[position])
    result = b.aten(op.name.removeprefix("aten."), *operands, result=op.result.type)
    return barrier(b, result) if inserted else result
