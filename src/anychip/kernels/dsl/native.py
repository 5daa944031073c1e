"""Functions and activations for shaders, made of the driver's own.

Those in `elementary` round by adding a large number, which NVIDIA's driver optimises away.
"""

import functools
import math
from collections.abc import Callable

from anychip.kernels.dsl.elementary import LOG2_E, LOG2_TAIL
from anychip.kernels.dsl.values import Value, apply, at_least, at_most, intrinsic, where
from anychip.kernels.sites import Activation


def exp(x: Value) -> Value:
    """The card's own instruction, which may be off by 3 + 2|x| units in the last place.

    IREE 3.14 expands `math.exp` into a polynomial, which doubles the time of attention.
    """
    return apply("spirv.GL.Exp", x)


def erf(x: Value) -> Value:
    return intrinsic("erf", x)


def tanh(x: Value) -> Value:
    return intrinsic("tanh", at_most(at_least(x, -10), 10))  # some drivers give NaN for a large one


def times_sigmoid(x: Value | float, argument: Value) -> Value:
    small = exp(-abs(argument))  # a driver's division is not accurate for large divisors
    return x * where(argument < 0, small, 1.0) / (1 + small)


def _gelu(x: Value) -> Value:
    size, (*low, highest) = abs(x), (coefficient / LOG2_E for coefficient in LOG2_TAIL)
    tail = exp(functools.reduce(lambda total, each: total * size + each, reversed(low), x.code.value(highest, x.type)))
    return x * where(x > 0, 1 - tail, tail)


ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "relu": lambda x: at_least(x, 0),
    "gelu": _gelu,
    "gelu_tanh": lambda x: times_sigmoid(x, 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
    "quick_gelu": lambda x: times_sigmoid(x, 1.702 * x),
    "silu": lambda x: times_sigmoid(x, x),
    "tanh": tanh,
    "relu6": lambda x: at_most(at_least(x, 0), 6),
    "hardswish": lambda x: x * at_most(at_least(x + 3, 0), 6) * (1 / 6),
}
