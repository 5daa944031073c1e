"""Comparisons, bools and choices."""

from functools import partial

import numpy as np

from anychip_hexagon.graph import Graph, Tensor, UnsupportedError, constant
from anychip_hexagon.listing import Type
from anychip_hexagon.rules.arithmetic import apply
from anychip_hexagon.rules.conversion import cast
from anychip_hexagon.rules.movement import broadcast
from anychip_hexagon.rules.registry import RULES, rule

_MIRRORED = {"Less": "Greater", "LessOrEqual": "GreaterOrEqual", "Equal": "Equal"}
_MIRRORED |= {b: a for a, b in _MIRRORED.items()}


def compare(g: Graph, op: str, x: Tensor, y: Tensor | float) -> Tensor:
    """ONNX's comparison `op`. A constant keeps its exact value, even if f16 lacks that."""
    if not isinstance(y, Tensor):
        y = constant(y, "f32" if x.is_float or isinstance(y, float) else "i64")
    if x.value is not None and y.value is None:
        op, x, y = _MIRRORED[op], y, x
    if not (x.is_float or y.is_float):
        return g.pointwise(op, cast(g, x, "i64"), cast(g, y, "i64"), dtype="bool")
    x, y = cast(g, x, "f32"), cast(g, y, "f32")
    if y.value is None:
        return g.pointwise(op, x, y, dtype="bool")
    near = y.value.astype(np.float16)
    if op == "Equal" and (near != y.value).any():
        return g.pointwise("And", compare(g, "LessOrEqual", x, y), compare(g, "GreaterOrEqual", x, y))
    upwards = op in ("Less", "GreaterOrEqual")
    missed = near < y.value if upwards else near > y.value
    bound = np.where(missed, np.nextafter(near, np.float16(np.inf if upwards else -np.inf)), near)
    return g.pointwise(op, x, constant(bound, "f16").taken_as_finite(), dtype="bool")


def _comparison(op: str, g: Graph, kind: Type, x: Tensor, y: Tensor | float) -> Tensor:
    return g.pointwise("Not", compare(g, "Equal", x, y)) if op == "Unequal" else compare(g, op, x, y)


def _connective(op: str, bitwise: bool, g: Graph, kind: Type, *operands: Tensor) -> Tensor:
    if bitwise and kind.dtype != "bool":
        return _low_bits(g, op, *operands)
    return g.pointwise(op, *(cast(g, each, "bool") for each in operands))


def _low_bits(g: Graph, op: str, x: Tensor, mask: Tensor | None = None) -> Tensor:
    """`x & 255` and the like, as a remainder. That is how a program widens a byte."""
    numbers = np.unique(mask.value).tolist() if op == "And" and mask and mask.value is not None else []
    if len(numbers) != 1 or not 0 < numbers[0] < 2**30 or numbers[0] & (numbers[0] + 1):
        raise UnsupportedError("the NPU has no ops on the bits of a number")
    modulus = numbers[0] + 1
    x = broadcast(g, cast(g, x, "i64"), np.broadcast_shapes(x.shape, mask.shape if mask else ()))
    rest = apply(g, "Sub", x, apply(g, "Mul", apply(g, "Div", x, modulus), modulus))
    return g.pointwise("Where", compare(g, "Less", rest, 0), apply(g, "Add", rest, modulus), rest)


@rule("aten.where.self")
def where(g: Graph, kind: Type, condition: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
    dtype = "i32" if kind.dtype == "bool" else kind.dtype  # the node takes no bools
    return cast(g, g.pointwise("Where", condition, cast(g, x, dtype), cast(g, y, dtype)), kind.dtype)


_COMPARISONS = {
    "eq": "Equal",
    "ne": "Unequal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
for _name, _op in _COMPARISONS.items():
    RULES[f"aten.{_name}.Tensor"] = RULES[f"aten.{_name}.Scalar"] = partial(_comparison, _op)
for _op in ("And", "Or", "Xor", "Not"):
    RULES[f"aten.logical_{_op.lower()}"] = partial(_connective, _op, False)
    RULES[f"aten.bitwise_{_op.lower()}{'' if _op == 'Not' else '.Tensor'}"] = partial(_connective, _op, True)
