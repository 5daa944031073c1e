"""Functions that IREE 3.14 has for a CPU in f32, but not in f64."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.elementary import far_erfc, odd, polynomial, times_power_of_two
from anychip.frontend.decompositions.registry import aten, rule


def _in_doubles(op: Any) -> Callable[[Callable[..., Any]], None]:
    def register(formula: Callable[..., Any]) -> None:
        rule(op)(lambda x, **options: formula(x, **options) if x.dtype == torch.float64 else NotImplemented)

    return register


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


@_in_doubles(aten.gelu)
def gelu(x: Tensor, approximate: str = "none") -> Any:
    return x / 2 * (1 + (x * math.sqrt(0.5)).erf()) if approximate == "none" else NotImplemented
