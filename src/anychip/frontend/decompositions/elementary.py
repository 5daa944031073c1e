"""Elementary functions that torch-mlir 20261001 or IREE 3.14 lack, or get wrong at the ends of their range."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import wide
from anychip.frontend.decompositions.range_reduction import quadrant_and_rest
from anychip.frontend.decompositions.registry import aten, family, rule

_LOG_2 = math.log(2)


def in_floats(op: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Registers a formula that is computed in at least f32."""

    def register(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
        rule(op)(lambda *operands: formula(*map(wide, operands)).to(operands[0].dtype))
        return formula

    return register


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's method, with `coefficients` from the constant term up."""
    *lower, second, top = coefficients
    return functools.reduce(lambda total, c: total * x + c, lower[::-1], x * top + second)


def odd(x: Tensor, size: Tensor) -> Tensor:
    return torch.where(x < 0, -size, torch.where(x == 0, x, size))


def sine_and_cosine(quadrant: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
    """The sine and the cosine of `quadrant` right angles plus `rest`, which is at most half of one."""
    terms = range(9 if rest.dtype == torch.float64 else 5)
    sin = rest * polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cos = polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n) for n in terms])
    sin, cos = torch.where(quadrant & 1 == 0, sin, cos), torch.where(quadrant & 1 == 0, cos, -sin)
    return torch.where(quadrant & 2 == 0, sin, -sin), torch.where(quadrant & 2 == 0, cos, -cos)


@family(aten.sin, aten.cos, aten.tan)
def circular(op: Any, x: Tensor) -> Tensor:
    """`sin`, `cos` and `tan`.

    IREE reduces the angle in f32. That loses small ones, and a digit for every tenfold of a rotary position.
    """
    quadrant, rest = quadrant_and_rest(wide(x).abs())
    sin, cos = sine_and_cosine(quadrant, rest)
    return (cos if op is aten.cos.default else odd(x, sin if op is aten.sin.default else sin / cos)).to(x.dtype)


@rule(aten.atan)
def atan(x: Tensor) -> Tensor:
    """`atan` by a series.

    Vulkan lets the inverse circular functions be off by 4,096 units in the last place, and undefined past 1.
    """
    size, terms = wide(x).abs(), range(21 if x.dtype == torch.float64 else 9)
    near, far = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    rest = torch.where(near, size, torch.where(far, -1 / size, (size - 1) / (size + 1)))
    angle = rest * polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in terms])
    return odd(x, torch.where(near, angle, torch.where(far, angle + math.pi / 2, angle + math.pi / 4))).to(x.dtype)


@in_floats(aten.asin)
def asin(x: Tensor) -> Tensor:
    return torch.where(x.abs() > 1, math.nan, (x / ((1 - x) * (1 + x)).sqrt()).atan())


@in_floats(aten.acos)
def acos(x: Tensor) -> Tensor:
    return torch.where(x.abs() > 1, math.nan, 2 * ((1 - x) / (1 + x)).sqrt().atan())


@in_floats(aten.atan2)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    steep = y.abs() > x.abs()
    ratio = torch.where(steep, x / y, y / x).abs()
    angle = torch.where(y.abs() == x.abs(), (x != 0).to(x.dtype), ratio).atan()
    angle = torch.where(steep, math.pi / 2 - angle, angle)
    return torch.where(x.signbit(), math.pi - angle, angle).copysign(y)


@in_floats(aten.hypot)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    size = torch.where(large == 0, 0.0, large * (1 + (small / large) ** 2).sqrt())
    return torch.where(x.isinf() | y.isinf(), math.inf, size)


@in_floats(aten.log10)
def log10(x: Tensor) -> Tensor:
    return x.log() / math.log(10)


@in_floats(aten.log1p)
def log1p(x: Tensor) -> Tensor:
    """`log1p` by a series near zero.

    IREE's own formula, and that for `expm1`, rest on a rounding error, which a Vulkan driver may optimise away.
    """
    ratio, terms = x / (2 + x), range(14 if x.dtype == torch.float64 else 7)
    series = ratio * polynomial(ratio * ratio, [2 / (2 * n + 1) for n in terms])
    return torch.where(x.abs() < 0.4, series, (1 + x).log())


@in_floats(aten.expm1)
def expm1(x: Tensor) -> Tensor:
    terms = range(1, 16 if x.dtype == torch.float64 else 9)
    return torch.where(x.abs() < 0.5, x * polynomial(x, [1 / math.factorial(n) for n in terms]), x.exp() - 1)


@in_floats(aten.exp2)
def exp2(x: Tensor) -> Tensor:
    """`2 ** x`, exact for whole numbers."""
    limit = 2000 if x.dtype == torch.float64 else 250
    x = x.clamp(-limit, limit)
    whole = torch.where(x.isnan(), 0, x).round()
    return times_power_of_two(((x - whole) * _LOG_2).exp(), whole)


def times_power_of_two(x: Tensor, whole: Tensor) -> Tensor:
    """`ldexp`. The power is made in two halves, so that the product can overflow."""
    count, bias, digits = (whole.long(), 1023, 52) if x.dtype == torch.float64 else (whole.int(), 127, 23)
    low, high = (((n + bias) << digits).view(x.dtype) for n in (count >> 1, (count + 1) >> 1))
    return x * low * high


@in_floats(aten.sinh)
def sinh(x: Tensor) -> Tensor:
    grown = x.abs().expm1()
    return odd(x, torch.where(x.abs() < 1, (grown + grown / (grown + 1)) / 2, x.cosh() * x.abs().tanh()))


@in_floats(aten.cosh)
def cosh(x: Tensor) -> Tensor:
    root = (x.abs() / 2).exp()  # exp(x) overflows before cosh(x) does
    return root / 2 * root + 0.5 / root / root


@in_floats(aten.asinh)
def asinh(x: Tensor) -> Tensor:
    size = x.abs()
    return odd(x, torch.where(size > 1e9, size.log() + _LOG_2, (size + x * x / (1 + (1 + x * x).sqrt())).log1p()))


@in_floats(aten.acosh)
def acosh(x: Tensor) -> Tensor:
    return torch.where(x > 1e9, x.log() + _LOG_2, (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())


@in_floats(aten.atanh)
def atanh(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) / 2


@in_floats(aten.erfc)
def erfc(x: Tensor) -> Tensor:
    """The complementary error function. Far out, 1 - erf(x) has no digits left."""
    return torch.where(x > (2.5 if x.dtype == torch.float64 else 1.75), far_erfc(x), 1 - x.erf())


def far_erfc(x: Tensor) -> Tensor:
    return (-x * x).exp() / (math.sqrt(math.pi) * erfc_fraction(x))


def erfc_fraction(x: Tensor) -> Tensor:
    """Laplace's continued fraction."""
    fraction = x
    for n in range(40 if x.dtype == torch.float64 else 16, 0, -1):
        fraction = x + (n / 2) / fraction
    return fraction


@rule(aten.elu.default)
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, wide(x) * scale, (wide(x) * input_scale).expm1() * (alpha * scale))


@rule(aten.leaky_relu.default)
def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return torch.where(x > 0, x, x * slope)
