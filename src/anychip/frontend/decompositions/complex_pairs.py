"""Complex arithmetic on pairs of reals, since Vulkan and Metal have no complex type."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from anychip.frontend.decompositions.registry import (
    RETYPED,
    RETYPING,
    RULES,
    Unsupported,
    aten,
    core_decompositions,
    overloads,
)
from anychip.frontend.decompositions.registry import rule as register

Pair = tuple[Any, Any]

# The same on the real and on the imaginary parts.
_LINEAR = overloads(
    *(aten.view.default, aten.permute, aten.expand, aten.unsqueeze, aten.squeeze.dims, aten.slice.Tensor, aten.alias),
    *(aten.select.int, aten.clone, aten.flip, aten.repeat, aten.index.Tensor, aten.index_select, aten.gather),
    *(aten.unfold, aten.diagonal, aten.as_strided, aten.sum.dim_IntList, aten.mean, aten.cumsum, aten.neg, aten.cat),
    *(aten.slice_scatter, aten.index_put, aten.copy, aten.tril, aten.triu, aten.embedding),
)
_BILINEAR = overloads(aten.mul, aten.mm.default, aten.bmm.default, aten.matmul)


def parts(z: Any) -> Pair:
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    return torch.view_as_real(z).unbind(-1) if z.is_complex() else (z, torch.zeros_like(z))  # type: ignore[return-value]


@register(aten.complex.default)
def join(real: Tensor, imaginary: Tensor) -> Tensor:
    dtype = torch.promote_types(real.dtype, torch.float32)
    pair = torch.where(torch.arange(2) == 0, real.to(dtype).unsqueeze(-1), imaginary.to(dtype).unsqueeze(-1))
    return torch.view_as_complex(pair.contiguous())


@register(aten.polar.default)
def polar(size: Tensor, angle: Tensor) -> Tensor:
    return join(size * angle.cos(), size * angle.sin())


def _conjugate(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return join(real, -imaginary)


def _divide(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = parts(x), parts(y)
    if not _is_complex(y):
        return join(a / y, b / y)
    size = torch.hypot(c, d) if isinstance(y, Tensor) else abs(y)
    c, d = c / size, d / size
    return join((a * c + b * d) / size, (b * c - a * d) / size)


def _add(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    (a, b), (c, d) = parts(x), parts(y if alpha == 1 else y * alpha)
    return join(a + c, b + d)


def _equal(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = parts(x), parts(y)
    return torch.logical_and(a == c, b == d)


def _power(z: Tensor, exponent: Any) -> Tensor:
    if _is_complex(exponent) or not isinstance(z, Tensor):
        raise Unsupported("has a complex exponent. Write it with exp and log.")
    return polar(z.abs() ** exponent, z.angle() * exponent)


def _cast(x: Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    dtype = dtype or x.dtype
    if dtype.is_complex:
        return join(*(part.to(dtype.to_real()) for part in parts(x)))
    return x != 0 if dtype == torch.bool else torch.as_tensor(parts(x)[0]).to(dtype)


def _full(sizes: Any, value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return join(*(torch.full(sizes, part, dtype=(dtype or torch.complex64).to_real()) for part in parts(value)))


def _pad(z: Tensor, padding: Any, value: Any = 0) -> Tensor:
    return join(*(torch.constant_pad_nd(x, padding, fill) for x, fill in zip(parts(z), parts(value), strict=True)))


_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten._conj: _conjugate,
    aten._conj_physical: _conjugate,
    aten._to_copy: _cast,
    aten.abs: lambda z: torch.hypot(*parts(z)),
    aten.add: _add,
    aten.angle: lambda z: torch.atan2(*parts(z)[::-1]),
    aten.constant_pad_nd: _pad,
    aten.div: _divide,
    aten.eq: _equal,
    aten.exp: lambda z: polar(parts(z)[0].exp(), parts(z)[1]),
    aten.full: _full,
    aten.log: lambda z: join(z.abs().log(), z.angle()),
    aten.ne: lambda x, y: ~_equal(x, y),
    aten.pow: _power,
    aten.reciprocal: lambda z: _divide(1, z),
    aten.scalar_tensor: lambda value, **options: _full((), value, **options),
    aten.sqrt: lambda z: _power(z, 0.5),
    aten.sub: lambda x, y, alpha=1: _add(x, y, -alpha),
    aten.where: lambda mask, x, y: join(*(torch.where(mask, *pair) for pair in zip(parts(x), parts(y), strict=True))),
}
# These have rules of their own that take complex tensors, or do not read the elements.
_LEFT_ALONE = (
    *(aten.view_as_real, aten.sym_size, aten.sym_numel, aten._fft_c2c, aten._fft_c2r, aten.full_like, aten.empty),
    *(aten.split_with_sizes, aten.unbind, aten.linalg_vector_norm, aten._neg_view),
)


def _is_complex(value: Any) -> bool:
    if isinstance(value, Tensor | torch.dtype):
        return value.is_complex() if isinstance(value, Tensor) else value.is_complex
    return isinstance(value, complex)


def _on_pairs(op: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(_is_complex, pytree.tree_leaves((args, kwargs)))) or op.overloadpacket in _LEFT_ALONE:
        return NotImplemented
    if op.overloadpacket in _FORMULAS:
        return _FORMULAS[op.overloadpacket](*args, **kwargs)
    if op in _LINEAR:
        return join(*(op(*_side(args, side), **_side(kwargs, side)) for side in (0, 1)))
    if op in _BILINEAR:
        (a, b), (c, d), times = parts(args[0]), parts(args[1]), op.overloadpacket
        if not _is_complex(args[1]):
            return join(times(a, c), times(b, c))
        return join(times(a, c) - times(b, d), times(a, d) + times(b, c))
    if op in core_decompositions() and op not in RULES:
        return NotImplemented
    raise Unsupported("has a complex operand. Compute on the parts that torch.view_as_real gives.")


def _side(arguments: Any, side: int) -> Any:
    def pick(x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return x.to_real()
        return parts(x)[side] if isinstance(x, Tensor) and (x.is_complex() or x.is_floating_point()) else x

    return pytree.tree_map(pick, arguments)


RETYPING.insert(0, _on_pairs)
RETYPED.update(_LINEAR, _BILINEAR, overloads(*_FORMULAS))


@register(aten._neg_view.default)
def negated(x: Tensor) -> Tensor:
    return -x


@register(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, (x < 0) * math.pi)
