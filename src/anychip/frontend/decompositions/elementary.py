"""Elementary functions that torch-mlir 20261001 or IREE 3.14 lack, or get wrong at the ends of their range."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.arithmetic import bits
from anychip.frontend.decompositions.axes import wide
from anychip.frontend.decompositions.registry import aten, family, rule

_LOG_2 = math.log(2)
# 1 / (2 pi) in binary, 32 digits at a time, after two words of zeros.
_TURNS_PER_RADIAN = (0, 0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)


def _in_floats(op: Any) -> Callable[[Callable[..., Tensor]], None]:
    """Registers a formula that is computed in at least f32."""

    def register(formula: Callable[..., Tensor]) -> None:
        rule(op)(lambda *operands: formula(*map(wide, operands)).to(operands[0].dtype))

    return register


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """From the constant term up."""
    *lower, second, top = coefficients
    return functools.reduce(lambda total, c: total * x + c, lower[::-1], x * top + second)


def _odd(x: Tensor, size: Tensor) -> Tensor:
    return torch.where(x < 0, -size, size)


def _quadrant_and_rest(size: Tensor) -> tuple[Tensor, Tensor]:
    """Payne and Hanek's reduction: the mantissa times the digits of 1 / (2 pi) that matter at its exponent."""
    pattern = bits(size).long()
    start = ((pattern >> 23) - 86).clamp(min=0)
    word, shift = start >> 5, start & 31
    high, low = torch.zeros_like(pattern), torch.zeros_like(pattern)
    for n in range(1, 6):
        both = _TURNS_PER_RADIAN[n] << 32 | _TURNS_PER_RADIAN[n + 1]
        high = torch.where(word == n, both - (both >> 63 << 64), high)
        low = torch.where(word == n, _TURNS_PER_RADIAN[n + 2], low)
    turns = (pattern & 0x7FFFFF | 0x800000) * (high << shift | low >> (32 - shift))  # in units of 2 ** -64
    quadrant = (turns + 2**61) >> 62
    rest = (turns - (quadrant << 62)).float() * (2 * math.pi / 2**64)
    rest = torch.where((pattern >> 23) & 255 == 255, math.nan, rest)
    return torch.where(size < 0.75, 0, quadrant.int()), torch.where(size < 0.75, size, rest)


def sine_and_cosine(quadrant: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
    """Of `quadrant` right angles plus `rest`, which is at most half of one."""
    terms = range(9 if rest.dtype == torch.float64 else 5)
    sin = rest * _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cos = _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n) for n in terms])
    sin, cos = torch.where(quadrant & 1 == 0, sin, cos), torch.where(quadrant & 1 == 0, cos, -sin)
    return torch.where(quadrant & 2 == 0, sin, -sin), torch.where(quadrant & 2 == 0, cos, -cos)


@family(aten.sin, aten.cos, aten.tan)
def circular(op: Any, x: Tensor) -> Any:
    """IREE reduces the angle in f32. That loses small ones, and a digit for every tenfold of a rotary position."""
    if x.dtype == torch.float64:
        return NotImplemented
    quadrant, rest = _quadrant_and_rest(wide(x).abs())
    sin, cos = sine_and_cosine(quadrant, rest)
    return (cos if op is aten.cos.default else _odd(x, sin if op is aten.sin.default else sin / cos)).to(x.dtype)


@rule(aten.atan)
def atan(x: Tensor) -> Any:
    """Vulkan lets the inverse circular functions be off by 4,096 units in the last place, and undefined past 1."""
    if x.dtype == torch.float64:
        return NotImplemented
    size = wide(x).abs()
    near, far = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    rest = torch.where(near, size, torch.where(far, -1 / size, (size - 1) / (size + 1)))
    angle = rest * _polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in range(9)])
    return _odd(x, torch.where(near, angle, torch.where(far, angle + math.pi / 2, angle + math.pi / 4))).to(x.dtype)


@_in_floats(aten.asin)
def asin(x: Tensor) -> Tensor:
    return torch.where(x.abs() > 1, math.nan, (x / ((1 - x) * (1 + x)).sqrt()).atan())


@_in_floats(aten.acos)
def acos(x: Tensor) -> Tensor:
    return torch.where(x.abs() > 1, math.nan, 2 * ((1 - x) / (1 + x)).sqrt().atan())


@_in_floats(aten.atan2)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    steep = y.abs() > x.abs()
    ratio = torch.where(steep, x / y, y / x).abs()
    angle = torch.where(y.abs() == x.abs(), (x != 0).to(x.dtype), ratio).atan()
    angle = torch.where(steep, math.pi / 2 - angle, angle)
    return torch.where(x.signbit(), math.pi - angle, angle).copysign(y)


@_in_floats(aten.hypot)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    size = torch.where(large == 0, 0.0, large * (1 + (small / large) ** 2).sqrt())
    return torch.where(x.isinf() | y.isinf(), math.inf, size)


@_in_floats(aten.log10)
def log10(x: Tensor) -> Tensor:
    return x.log() / math.log(10)


@rule(aten.log1p)
def log1p(x: Tensor) -> Any:
    """IREE's own formula, and that for `expm1`, rest on a rounding error, which a Vulkan driver may optimise away."""
    if x.dtype == torch.float64:
        return NotImplemented
    y = wide(x)
    ratio = y / (2 + y)
    series = ratio * _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(7)])
    return torch.where(y.abs() < 0.4, series, (1 + y).log()).to(x.dtype)


@rule(aten.expm1)
def expm1(x: Tensor) -> Any:
    if x.dtype == torch.float64:
        return NotImplemented
    y = wide(x)
    series = y * _polynomial(y, [1 / math.factorial(n) for n in range(1, 9)])
    return torch.where(y.abs() < 0.5, series, y.exp() - 1).to(x.dtype)


@_in_floats(aten.exp2)
def exp2(x: Tensor) -> Tensor:
    """Exact for whole numbers. The power of two is made in two halves, so that it can overflow."""
    if x.dtype == torch.float64:
        return (x * _LOG_2).exp()
    x = x.clamp(-250, 250)
    whole = torch.where(x.isnan(), 0, x).round()
    low, high = (((n + 127) << 23).view(torch.float32) for n in (whole.int() >> 1, (whole.int() + 1) >> 1))
    return ((x - whole) * _LOG_2).exp() * low * high


@_in_floats(aten.sinh)
def sinh(x: Tensor) -> Tensor:
    grown = x.abs().expm1()
    return _odd(x, torch.where(x.abs() < 1, (grown + grown / (grown + 1)) / 2, x.cosh() * x.abs().tanh()))


@_in_floats(aten.cosh)
def cosh(x: Tensor) -> Tensor:
    root = (x.abs() / 2).exp()  # exp(x) overflows before cosh(x) does
    return root / 2 * root + 0.5 / root / root


@_in_floats(aten.asinh)
def asinh(x: Tensor) -> Tensor:
    size = x.abs()
    return _odd(x, torch.where(size > 1e9, size.log() + _LOG_2, (size + x * x / (1 + (1 + x * x).sqrt())).log1p()))


@_in_floats(aten.acosh)
def acosh(x: Tensor) -> Tensor:
    return torch.where(x > 1e9, x.log() + _LOG_2, (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())


@_in_floats(aten.atanh)
def atanh(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) / 2


@_in_floats(aten.erfc)
def erfc(x: Tensor) -> Tensor:
    """Far out, 1 - erf(x) has no digits left, and Laplace's continued fraction takes over."""
    fraction = x
    for n in range(16, 0, -1):
        fraction = x + (n / 2) / fraction
    return torch.where(x > 1.75, (-x * x).exp() / (math.sqrt(math.pi) * fraction), 1 - x.erf())


@rule(aten.elu.default)
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, wide(x) * scale, (wide(x) * input_scale).expm1() * (alpha * scale))


@rule(aten.leaky_relu.default)
def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return torch.where(x > 0, x, x * slope)
