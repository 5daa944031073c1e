"""The gamma, inverse error and Bessel functions, which torch-mlir 20261001 lacks."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import as_tensor
from anychip.frontend.decompositions.elementary import erfc_fraction, in_floats, odd, polynomial
from anychip.frontend.decompositions.registry import aten, rule

_EULER = 0.5772156649015329
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # the even ones, from the second
_LARGE = 9  # from here, Stirling's series has all the digits
_ROOT_PI = math.sqrt(math.pi)


@functools.cache
def _zeta_less_one(power: int) -> float:
    """Riemann's zeta less one, with the tail by the Euler-Maclaurin formula."""
    last = 1000.0
    tail = (last / (power - 1) + 1 / 2 + power / (12 * last)) * math.pow(last, -power)
    return math.fsum(n**-power for n in range(2, int(last))) + tail


@in_floats(aten.lgamma)
def log_gamma(x: Tensor) -> Tensor:
    """`lgamma`. A small argument is moved next to 2, where a series keeps the digits of a result near zero."""
    size, powers = x.abs(), range(2, 27 if x.dtype == torch.float64 else 12)
    whole = size.round()
    rest = size - whole
    near = rest * polynomial(rest, [1 - _EULER, *((-1) ** n * _zeta_less_one(n) / n for n in powers)])
    steps = functools.reduce(torch.mul, (torch.where(whole > n, rest + n, 1.0) for n in range(2, _LARGE)))
    near = near + torch.where(whole == 0, 1 / size, steps).log() - torch.where(whole < 2, rest.log1p(), 0.0)
    series = polynomial(1 / (size * size), [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)])
    far = (size - 0.5) * (size.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series / size
    result = torch.where(size < _LARGE, near, far)
    reflected = (math.pi / (math.pi * rest).sin().abs()).log() - size.log() - result
    return torch.where(x.isinf() | ((x <= 0) & (rest == 0)), math.inf, torch.where(x < 0, reflected, result))


@in_floats(aten.digamma)
def digamma(x: Tensor) -> Tensor:
    start = torch.where(x < 0, 1 - x, x)
    far = start + _LARGE
    series = polynomial(1 / (far * far), [0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))])
    result = far.log() - 0.5 / far - series - sum((1 / (start + n) for n in range(1, _LARGE)), 1 / start)
    rest = x - x.round()
    return torch.where(x < 0, torch.where(rest == 0, math.nan, result - math.pi / (math.pi * rest).tan()), result)


@in_floats(aten.special_erfcx)
def scaled_erfc(x: Tensor) -> Tensor:
    far = x > (2.5 if x.dtype == torch.float64 else 1.75)
    return torch.where(far, 1 / (_ROOT_PI * erfc_fraction(x)), (x * x).exp() * (1 - x.erf()))


def _inverse_erf(size: Tensor, rest: Tensor) -> Tensor:
    """Newton's method, from Winitzki's estimate. `rest` is `1 - size`, and near 1 it alone has the digits."""
    central, log_rest = size < 0.5, rest.log()
    depth = -(log_rest + size.log1p()) / 0.147
    middle = 2 / (math.pi * 0.147) - depth * (0.147 / 2)
    y = torch.where(
        central, size * (1 + size * size * 0.3) * (_ROOT_PI / 2), ((middle**2 + depth).sqrt() - middle).sqrt()
    )
    for _ in range(3 if size.dtype == torch.float64 else 2):
        scaled = torch.special.erfcx(y)
        step = torch.where(central, (size - y.erf()) * (y * y).exp(), (scaled.log() - y * y - log_rest) * scaled)
        y = y + step * (_ROOT_PI / 2)
    return torch.where(rest > 0, y, torch.where(rest == 0, math.inf, torch.full_like(y, math.nan)))


@in_floats(aten.erfinv)
def erfinv(x: Tensor) -> Tensor:
    return odd(x, _inverse_erf(x.abs(), 1 - x.abs()))


@in_floats(aten.special_ndtri)
def normal_quantile(p: Tensor) -> Tensor:
    return odd(2 * p - 1, _inverse_erf((2 * p - 1).abs(), 2 * torch.minimum(p, 1 - p)) * math.sqrt(2))


@in_floats(aten.special_i0e)
def scaled_bessel(x: Tensor) -> Tensor:
    """`i0e`. Both series are nested, since their coefficients are beyond the range of f32."""
    limit, near_terms, far_terms = (25, 45, 16) if x.dtype == torch.float64 else (10, 18, 8)
    size = x.abs()
    near = far = torch.ones_like(x)
    square, inverse = x * x, 1 / size
    for n in range(near_terms, 0, -1):
        near = 1 + near * square * (1 / (2 * n) ** 2)
    for n in range(far_terms, 0, -1):
        far = 1 + far * inverse * ((2 * n - 1) ** 2 / (8 * n))
    return torch.where(size < limit, near * (-size).exp(), far * (inverse / (2 * math.pi)).sqrt())


@in_floats(aten.i0)
def bessel(x: Tensor) -> Tensor:
    return x.abs().exp() * scaled_bessel(x)


@rule(aten.kaiser_window)
def kaiser_window(
    size: int, periodic: bool = True, beta: float = 12.0, *, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    if size == 1:
        return torch.ones(1)
    dtype, span = torch.promote_types(dtype or torch.float32, torch.float32), size - 1 + periodic
    steps = torch.arange(size, dtype=dtype)
    return torch.i0((steps * (span - steps)).sqrt() * (2 * beta / span)) / torch.i0(as_tensor(beta, dtype))
