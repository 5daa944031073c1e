"""Activations. None of them can overflow.

QNN 2.51's own Gelu and Sigmoid are approximations that are off by up to 4e-3 after a matmul, into which it fuses them.
The next layer adds up thousands of such errors. So both are made of Exp, which is right to f16's last bit.
"""

from collections.abc import Callable, Sequence
from functools import partial

from anychip_hexagon.graph import Graph, Tensor
from anychip_hexagon.listing import Type
from anychip_hexagon.rules.arithmetic import apply
from anychip_hexagon.rules.conversion import cast
from anychip_hexagon.rules.logic import compare
from anychip_hexagon.rules.registry import RULES, rule

_FLAT = 20.0  # from here on, a sigmoid's tail is zero in f16
# Cubics without a constant, from the highest power. Each is a least-squares fit to the logarithm of twice the tail of
# GELU's distribution, and leaves an error of 1e-4 in the result.
_EXACT_GELU, _TANH_GELU = (-0.019356, -0.337905, -0.791136), (-0.025533, -0.323605, -0.797530)


def _clamp(g: Graph, x: Tensor, low: float, high: float) -> Tensor:
    return apply(g, "Min", apply(g, "Max", x, low), high)


def _magnitude(g: Graph, x: Tensor, limit: float) -> Tensor:
    return apply(g, "Min", g.pointwise("Abs", x), limit)


def _logistic_tail(g: Graph, magnitude: Tensor, slope: float) -> Tensor:
    """`sigmoid(-slope * magnitude)`, whose small values keep their precision."""
    power = g.pointwise("Exp", apply(g, "Mul", magnitude, -slope))
    return apply(g, "Div", power, apply(g, "Add", power, 1))


def _sigmoid(g: Graph, x: Tensor) -> Tensor:
    tail = _logistic_tail(g, _magnitude(g, x, _FLAT), 1)
    return g.pointwise("Where", compare(g, "Less", x, 0), tail, apply(g, "Sub", cast(g, 1, x.dtype), tail))


def _swish(slope: float, g: Graph, x: Tensor) -> Tensor:
    magnitude = _magnitude(g, x, _FLAT / slope)
    return apply(g, "Sub", g.pointwise("Relu", x), apply(g, "Mul", magnitude, _logistic_tail(g, magnitude, slope)))


def _gelu(coefficients: Sequence[float], g: Graph, x: Tensor) -> Tensor:
    """`relu(x) - |x| / 2 * exp(p(|x|))`, for the cubic `p`."""
    magnitude = _magnitude(g, x, 5.5)
    exponent = apply(g, "Mul", magnitude, coefficients[0])
    for coefficient in coefficients[1:]:
        exponent = apply(g, "Mul", apply(g, "Add", exponent, coefficient), magnitude)
    dip = apply(g, "Mul", g.pointwise("Exp", exponent), apply(g, "Mul", magnitude, 0.5))
    return apply(g, "Sub", g.pointwise("Relu", x), dip)


_ACTIVATIONS: dict[str, Callable[[Graph, Tensor], Tensor]] = {
    "relu": lambda g, x: g.pointwise("Relu", x) if x.is_float else apply(g, "Max", x, 0),
    "relu6": lambda g, x: _clamp(g, x, 0, 6),
    "tanh": lambda g, x: g.pointwise("Tanh", x),
    "sigmoid": _sigmoid,
    "silu": partial(_swish, 1),
    "quick_gelu": partial(_swish, 1.702),
    "gelu": partial(_gelu, _EXACT_GELU),
    "gelu_tanh": partial(_gelu, _TANH_GELU),
    "hardswish": lambda g, x: apply(g, "Mul", x, apply(g, "Mul", apply(g, "Add", _clamp(g, x, -3, 3), 3), 1 / 6)),
}


def activate(g: Graph, name: str | None, x: Tensor) -> Tensor:
    return x if name is None else _ACTIVATIONS[name](g, g.finite(x))


def _activation(name: str, g: Graph, kind: Type, x: Tensor) -> Tensor:
    return activate(g, name, cast(g, x, kind.dtype))


RULES |= {f"aten.{name}": partial(_activation, name) for name in ("relu", "tanh", "sigmoid", "silu", "hardswish")}
RULES["anychip.quick_gelu"] = partial(_activation, "quick_gelu")


@rule("aten.gelu")
def _either_gelu(g: Graph, kind: Type, x: Tensor, approximation: str) -> Tensor:
    return activate(g, "gelu_tanh" if approximation == "tanh" else "gelu", x)


@rule("aten.hardtanh")
def _hardtanh(g: Graph, kind: Type, x: Tensor, low: float, high: float) -> Tensor:
    return _clamp(g, x, low, high)
