"""Functions that IREE 3.14 has in f32, but not in f64 for a CPU or for Vulkan."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import is_empty
from anychip.frontend.decompositions.elementary import far_erfc, odd, polynomial, times_power_of_two
from anychip.frontend.decompositions.registry import aten, rule

_LN2 = 0.693147180369123816490, 1.90821492927058770002e-10  # the first has few enough bits for exact multiples
_ROOT_OF_HALF = 0x3FE6A09E667F3BCD  # its bits


def _in_doubles(op: Any) -> Callable[[Callable[..., Any]], None]:
    def register(formula: Callable[..., Any]) -> None:
        rule(op)(lambda x, *more, **named: formula(x, *more, **named) if x.dtype == torch.float64 else NotImplemented)

    return register


@_in_doubles(aten.exp)
def exp(x: Tensor) -> Tensor:
    bounded = x.clamp(-760, 720)
    whole = torch.where(x == x, bounded / math.log(2), 0).round()
    rest = bounded - whole * _LN2[0] - whole * _LN2[1]
    return times_power_of_two(polynomial(rest, [1 / math.factorial(n) for n in range(14)]), whole)


@_in_doubles(aten.log)
def log(x: Tensor) -> Tensor:
    """From the series of atanh, for a mantissa between the square roots of 1/2 and 2."""
    is_subnormal = x < 2.0**-1000
    normal = torch.where(is_subnormal, x * 2.0**100, x)
    whole = ((normal.view(torch.int64) - _ROOT_OF_HALF) >> 52).double()
    mantissa, whole = times_power_of_two(normal, -whole), whole - 100 * is_subnormal
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(12)])
    found = torch.where(x == math.inf, x, whole * _LN2[0] + (series + whole * _LN2[1]))
    return torch.where(x > 0, found, torch.where(x == 0, -math.inf, torch.full_like(x, math.nan)))


@_in_doubles(aten.tanh)
def tanh(x: Tensor) -> Tensor:
    shrunk = (-2 * x.abs()).expm1()
    return odd(x, -shrunk / (2 + shrunk))


@_in_doubles(aten.log2)
def log2(x: Tensor) -> Tensor:
    """`log2` in f64, exact for powers of two."""
    whole = torch.where((x > 0) & (x < math.inf), x.log() / math.log(2), 0).round()
    return whole + times_power_of_two(x, -whole).log() / math.log(2)


@_in_doubles(aten.erf)
def erf(x: Tensor) -> Tensor:
    """`erf` in f64. Near zero it uses the series whose terms are all positive."""
    terms = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(40)]
    near = x * polynomial(x * x, terms) * (-x * x).exp() * (2 / math.sqrt(math.pi))
    return torch.where(x.abs() > 2.5, odd(x, 1 - far_erfc(x.abs())), near)


@_in_doubles(aten.sigmoid)
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


@_in_doubles(aten.silu)
def silu(x: Tensor) -> Tensor:
    return x / (1 + (-x).exp())


@_in_doubles(aten.gelu)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return x / 2 * (1 + (x * math.sqrt(0.5)).erf())
    return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())


def _shifted(x: Tensor, axis: int) -> Tensor:
    return x if is_empty(x) else x - x.amax(axis, keepdim=True)


@_in_doubles(aten._softmax)
def softmax(x: Tensor, axis: int, widens: bool) -> Tensor:
    weights = _shifted(x, axis).exp()
    return weights / weights.sum(axis, keepdim=True)


@_in_doubles(aten._log_softmax)
def log_softmax(x: Tensor, axis: int, widens: bool) -> Tensor:
    return (shifted := _shifted(x, axis)) - shifted.exp().sum(axis, keepdim=True).log()
