"""Small questions that several passes ask about a value."""

from typing import Any

from anychip.core.dtypes import FLOATS
from anychip.lowering.ir.graph import Op, Value

CASTS = ("aten._to_copy", "aten.to.dtype")
JOINING = (
    *(f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div", "remainder", "eq", "ne", "lt", "le", "gt", "ge")),
    *(f"aten.bitwise_{name}.Tensor" for name in ("and", "or", "xor", "left_shift", "right_shift")),
    *(f"aten.logical_{name}" for name in ("and", "or", "xor")),
    *("aten.where.self", "aten.div.Tensor_mode", "aten.pow.Tensor_Tensor"),
)
_BY_SCALAR = ("add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge")
_UNARY = (
    "clone alias view.dtype abs neg floor ceil round sqrt rsqrt reciprocal exp expm1 log log2 log1p tanh erf"
    " asin acos atan sigmoid relu gelu silu logical_not bitwise_not pow.Tensor_Scalar hardtanh hardswish"
)
ELEMENTWISE = frozenset(
    {*JOINING, *CASTS, *(f"aten.{name}" for name in _UNARY.split()), *(f"aten.{name}.Scalar" for name in _BY_SCALAR)}
)
_SAME_VALUE = (
    "aten.scalar_tensor",
    "aten.Int.bool",
    "aten.clone",
    "aten.alias",
    "aten.expand",
    "aten.unsqueeze",
    "aten.view",
)


def sole_producer(value: Any, *names: str) -> Op | None:
    """The op that made `value`, if it is one of `names` and its result has one reader, in the same block.

    The reader may then do that op's work. From inside a loop it would repeat that work at every turn.
    """
    op = value.made_by(*names) if isinstance(value, Value) else None
    return op if op and len(users := value.users) == 1 and users[0].block == op.block else None


def uniform(value: Any) -> bool | int | float | None:
    """The number that `value` is, or that fills it."""
    if not isinstance(value, Value):
        return value if isinstance(value, int | float) else None
    op = value.op
    if op is None:
        return None
    if op.name == "vtensor.literal":
        return op.literal()
    if op.name in _SAME_VALUE:
        return uniform(op.args[0])
    if op.name in CASTS and value.dtype in FLOATS:
        return uniform(op.args[0])
    return uniform(op.args[1]) if op.name in ("aten.full", "aten.full_like") else None


def is_last_axis(axis: Any, rank: int) -> bool:
    return axis in (-1, rank - 1, [-1], [rank - 1])


def untransposed(value: Value) -> Value | None:
    """`x`, if `value` is `x` with its last two axes swapped."""
    op, rank = value.made_by("aten.permute"), value.rank
    if op is None or [axis % rank for axis in op.args[1]] != [*range(rank - 2), rank - 1, rank - 2]:
        return None
    return op.operands[0]


def is_constant(value: Value) -> bool:
    """Whether `value` follows from numbers and sizes alone, with no argument's or weight's elements."""
    pending, seen = [value], {value}
    while pending:
        op = pending.pop().op
        if op is None or op.has_blocks or not op.name.startswith(("aten.", "prim.", "constant.", "vtensor.")):
            return False
        if op.name != "aten.size.int":
            pending += set(op.operands) - seen
            seen.update(op.operands)
    return True
