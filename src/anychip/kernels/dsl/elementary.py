"""Elementary functions and activations on f32 vectors, without branches or library calls.

The polynomials are minimax fits, lowest power first. Every function passes a NaN on.
"""

import math
from collections.abc import Callable, Sequence

from anychip.kernels.dsl.values import Value, at_least, at_most, copysign, fma, where
from anychip.kernels.sites import Activation

LOG2_E = math.log2(math.e)
_LN_2 = (0.693359375, -2.12194440e-4)  # in two parts, the first short enough to multiply exactly

# Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127

_EXP2 = (1.0, 0.693146978, 0.24022242, 0.0555073376, 0.009671518, 0.00132647425)  # 2^x, |x| <= 1/2
_TANH = (1.0, -0.333332839, 0.133314911, -0.0537434847, 0.0206505411, -0.00571699066)  # tanh(x) / x, in x^2
_ERF = (1.12837915, -0.37612472, 0.112803309, -0.0266137081, 0.00446120533)  # erf(x) / x, in x^2
_SMALL = 0.625  # where those two stop

# log2 of the normal distribution's upper tail. Fitted up to 6; beyond that it only has to keep falling, as it does.
LOG2_TAIL = (
    *(-1.0, -1.15110604, -0.459198281, -0.0525336136, 0.00712686581),
    *(-0.000191704062, -0.00016129362, 3.37377715e-05, -2.33494534e-06),
)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def _power_of_two(rounded: Value) -> Value:
    """2^n from `n + _ROUNDER`, where n = -127 gives exactly 0."""
    return (rounded.cast("bitcast", "i32") << 23).cast("bitcast", "f32")


def exp2_of_negative(x: Value) -> Value:
    """2^x for x <= 0: exactly 1 at 0, and exactly 0 below the normal range."""
    x = at_least(x, -127)
    rounded = x + _ROUNDER
    return _polynomial(x - (rounded - _ROUNDER), _EXP2) * _power_of_two(rounded)


def exp(x: Value) -> Value:
    """`e ** x`. Results under about 2e-38 are 0."""
    x = at_most(at_least(x, -87.5), 89)
    rounded = fma(x, LOG2_E, _ROUNDER - 1)  # one power short: 2^128 does not exist, though 0.9 * 2^128 does
    power = rounded - (_ROUNDER - 1)
    rest = fma(power, -_LN_2[1], fma(power, -_LN_2[0], x))
    return _polynomial(rest, [2 * c * LOG2_E**n for n, c in enumerate(_EXP2)]) * _power_of_two(rounded)


def _normal_tail(x: Value) -> Value:
    """The chance that a standard normal variable exceeds |x|."""
    return exp2_of_negative(_polynomial(abs(x), LOG2_TAIL))


def erf(x: Value) -> Value:
    far = copysign(fma(_normal_tail(x * math.sqrt(2)), -2, 1), x)
    return where(abs(x) < _SMALL, x * _polynomial(x * x, _ERF), far)


def tanh(x: Value) -> Value:
    decay = exp2_of_negative(abs(x) * (-2 * LOG2_E))
    return where(abs(x) < _SMALL, x * _polynomial(x * x, _TANH), copysign((1 - decay) / (1 + decay), x))


def _gelu(x: Value) -> Value:
    tail = _normal_tail(x)
    return x * where(x > 0, 1 - tail, tail)


def _gelu_tanh(x: Value) -> Value:
    slope = -2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
    return x / (1 + exp(x * fma(x * x, 0.044715 * slope, slope)))


ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "relu": lambda x: at_least(x, 0),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "quick_gelu": lambda x: x / (1 + exp(x * -1.702)),
    "silu": lambda x: x / (1 + exp(-x)),
    "tanh": tanh,
    "relu6": lambda x: at_most(at_least(x, 0), 6),
    "hardswish": lambda x: x * (at_most(at_least(x + 3, 0), 6) * (1 / 6)),
}
