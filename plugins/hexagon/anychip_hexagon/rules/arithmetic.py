"""Pointwise arithmetic. Each rule guards the domain in which QNN 2.51's node is right."""

import math
from functools import partial

import numpy as np
from msgspec import structs

from anychip_hexagon.graph import LARGEST, SMALLEST, Graph, Tensor, UnsupportedError, constant
from anychip_hexagon.listing import FLOATS, Type
from anychip_hexagon.rules.conversion import cast, require_f16
from anychip_hexagon.rules.registry import RULES, rule

_TINIEST = 2.0**-24  # of all positive numbers in f16
_LARGEST_EXPONENT, _LEAST_EXPONENT = 11.08, -20.0  # beyond these, a power of e is infinite or zero in f16


def apply(g: Graph, op: str, x: Tensor, y: Tensor | float) -> Tensor:
    """A node of two operands, in the type of the first. Nothing guards its result."""
    return g.pointwise(op, x, cast(g, y, x.dtype))


def check_factor(x: Tensor) -> Tensor:
    """Refuse a constant in f32 that is too small to multiply by in f16."""
    if x.value is not None and x.value.dtype == np.float32 and not x.infinite:
        exact = x.value.astype(np.float64)
        if np.linalg.norm(exact.astype(np.float16) - exact) > 2e-3 * np.linalg.norm(exact):
            raise UnsupportedError(f"the factor {np.abs(exact).max():.2g} is too small for f16")
    return x


@rule("aten.add.Tensor", "aten.add.Scalar")
def add(g: Graph, kind: Type, x: Tensor, y: Tensor | float, alpha: float = 1, op: str = "Add") -> Tensor:
    x, y = cast(g, x, kind.dtype), cast(g, y, kind.dtype)
    if kind.dtype == "bool":
        return g.pointwise("Or", x, y)
    y = y if alpha == 1 else multiply(g, kind, y, alpha)
    if y.infinite and op == "Add":
        x, y = y, x
    if not (x.absorbs or x.masks == {-math.inf}):
        return g.in_range(g.pointwise(op, x, y))
    # A mask's infinities pass through.
    is_finite = g.pointwise(
        "LessOrEqual", g.pointwise("Abs", x.taken_as_finite()), cast(g, LARGEST, "f16"), dtype="bool"
    )
    total = g.in_range(g.pointwise(op, g.pointwise("Where", is_finite, x, cast(g, 0, x.dtype)).taken_as_finite(), y))
    return g.pointwise("Where", is_finite, total, x)


RULES["aten.sub.Tensor"] = RULES["aten.sub.Scalar"] = partial(add, op="Sub")


@rule("aten.mul.Tensor", "aten.mul.Scalar")
def multiply(g: Graph, kind: Type, x: Tensor, y: Tensor | float) -> Tensor:
    factors = [check_factor(cast(g, each, kind.dtype)) for each in (x, y)]
    if kind.dtype == "bool":
        return g.pointwise("And", *factors)
    product = g.pointwise("Mul", *factors)
    shrinks = any(each.value is not None and ((each.value >= -1) & (each.value <= 1)).all() for each in factors)
    return product if shrinks and product.is_float else g.in_range(product)


@rule("aten.div.Tensor", "aten.div.Scalar")
def divide(g: Graph, kind: Type, x: Tensor, y: Tensor | float) -> Tensor:
    y = cast(g, y, kind.dtype)
    if y.value is not None:
        return multiply(g, kind, x, constant(1 / y.value.astype(np.float32), "f32").declared(kind.dtype))
    # The node multiplies by a reciprocal, which must be a normal number.
    g.require(g.pointwise("Abs", y), SMALLEST, 1 / SMALLEST, "a divisor's magnitude is outside 6.1e-05..16384")
    return g.in_range(g.pointwise("Div", cast(g, x, kind.dtype), y))


@rule("aten.reciprocal")
def _reciprocal(g: Graph, kind: Type, x: Tensor) -> Tensor:
    return divide(g, kind, cast(g, 1, kind.dtype), x)


@rule("aten.div.Tensor_mode", "aten.div.Scalar_mode")
def _quotient(g: Graph, kind: Type, x: Tensor, y: Tensor | float, mode: str | None) -> Tensor:
    if mode != "trunc" or kind.dtype in FLOATS:
        raise UnsupportedError("the NPU rounds only the quotients of integers, towards zero")
    return g.in_range(apply(g, "Div", cast(g, x, kind.dtype), y))


@rule("aten.fmod.Tensor", "aten.fmod.Scalar")
def _remainder(g: Graph, kind: Type, x: Tensor, y: Tensor | float) -> Tensor:
    return apply(g, "Sub", cast(g, x, kind.dtype), apply(g, "Mul", _quotient(g, kind, x, y, "trunc"), y))


@rule("aten.neg")
def _negate(g: Graph, kind: Type, x: Tensor) -> Tensor:
    if not x.is_float:
        return multiply(g, kind, x, constant(-1, "i32").declared(x.dtype))
    return g.pointwise("Neg", x)


@rule("aten.abs")
def _magnitude(g: Graph, kind: Type, x: Tensor) -> Tensor:
    result = structs.replace(g.pointwise("Abs", x.taken_as_finite()), masks=frozenset(map(abs, x.masks)))
    return result if x.is_float else g.in_range(result)


@rule("aten.pow.Tensor_Scalar")
def _power(g: Graph, kind: Type, x: Tensor, exponent: float) -> Tensor:
    if exponent not in (2, 3):
        raise UnsupportedError(f"the NPU has no power of {exponent}")
    square = multiply(g, kind, x, x)
    return square if exponent == 2 else multiply(g, kind, square, x)


def _positive(g: Graph, kind: Type, x: Tensor, least: float) -> Tensor:
    """A value that the program keeps in f32, such as a sum of squares, has lost too many bits if it is subnormal."""
    least = SMALLEST if x.dtype == "f32" and not x.exact else least
    return g.require(g.finite(cast(g, x, kind.dtype)), least, math.inf, f"its operand is below {least:.2g}")


@rule("aten.sqrt")
def _root(g: Graph, kind: Type, x: Tensor) -> Tensor:
    return g.pointwise("Sqrt", _positive(g, kind, x, 0))


@rule("aten.rsqrt")
def _inverse_root(g: Graph, kind: Type, x: Tensor) -> Tensor:
    return g.pointwise("Reciprocal", g.pointwise("Sqrt", _positive(g, kind, x, _TINIEST)))


@rule("aten.log")
def logarithm(g: Graph, kind: Type, x: Tensor) -> Tensor:
    return g.pointwise("Log", _positive(g, kind, x, _TINIEST))


@rule("aten.log2")
def _binary_logarithm(g: Graph, kind: Type, x: Tensor) -> Tensor:
    return apply(g, "Mul", logarithm(g, kind, x), 1 / math.log(2))


@rule("aten.exp")
def _exponential(g: Graph, kind: Type, x: Tensor) -> Tensor:
    x = g.require(cast(g, x, kind.dtype), -math.inf, _LARGEST_EXPONENT, "its result is too large for f16")
    return g.pointwise("Exp", apply(g, "Max", x, _LEAST_EXPONENT))  # the node gives NaN far below zero


def _step(op: str, g: Graph, kind: Type, x: Tensor) -> Tensor:
    require_f16(x)
    return structs.replace(g.pointwise(op, x), exact=True) if x.is_float else x


RULES["aten.floor"], RULES["aten.ceil"] = partial(_step, "Floor"), partial(_step, "Ceil")


@rule("aten.round")
def _round(g: Graph, kind: Type, x: Tensor) -> Tensor:
    """From 1024 on every f16 is whole, and the node moves the odd ones."""
    is_whole = g.pointwise("GreaterOrEqual", g.pointwise("Abs", x), cast(g, 1024, x.dtype), dtype="bool")
    return g.pointwise("Where", is_whole, x, _step("Round", g, kind, x))
