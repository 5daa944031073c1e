"""FFTs as matrix products on real and imaginary parts. IREE 3.14's own takes only powers of two."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import is_static, take, wide
from anychip.frontend.decompositions.complex_pairs import Pair, join, parts
from anychip.frontend.decompositions.elementary import sine_and_cosine
from anychip.frontend.decompositions.registry import aten, rule

_DIRECT = 64  # a longer transform is split in two, if its length has factors


def _roots(rows: int, columns: int, size: int, sign: int, dtype: torch.dtype) -> Pair:
    """exp(sign * 2 pi i * row * column / size). Reducing the product first keeps the angle exact."""
    if is_static(size) and rows * columns < 2**22:  # exact in floats too, which divide much faster
        steps = torch.arange(rows, dtype=dtype)[:, None] * torch.arange(columns, dtype=dtype)
    else:
        steps = (torch.arange(rows)[:, None] * torch.arange(columns) % size).to(dtype)
    quadrant = (steps * 4 / size).round()
    sin, cos = sine_and_cosine(quadrant.int(), (steps * 4 - quadrant * size) * (math.pi / 2) / size)
    return cos, sin * sign


def _transform(real: Tensor, imaginary: Tensor | None, sign: int) -> Pair:
    """The DFT along the last axis."""
    size = real.shape[-1]
    factors = [n for n in range(2, math.isqrt(size) + 1) if size % n == 0] if is_static(size) and size > _DIRECT else []
    if not factors:
        cos, sin = _roots(size, size, size, sign, real.dtype)
        if imaginary is None:
            return real @ cos, real @ sin
        return real @ cos - imaginary @ sin, real @ sin + imaginary @ cos
    # Cooley and Tukey's split: transform the columns of a matrix, turn each element, and transform its rows.
    rows, columns = factors[-1], size // factors[-1]
    real = real.unflatten(-1, (rows, columns)).mT
    a, b = _transform(real, None if imaginary is None else imaginary.unflatten(-1, (rows, columns)).mT, sign)
    cos, sin = _roots(columns, rows, size, sign, real.dtype)
    a, b = _transform((a * cos - b * sin).mT, (a * sin + b * cos).mT, sign)
    return a.mT.flatten(-2), b.mT.flatten(-2)


def _along(axes: Sequence[int], real: Tensor, imaginary: Tensor | None, sign: int) -> Pair:
    for axis in axes:
        a, b = _transform(real.movedim(axis, -1), None if imaginary is None else imaginary.movedim(axis, -1), sign)
        real, imaginary = a.movedim(-1, axis), b.movedim(-1, axis)
    return real, imaginary


def _scaled(x: Tensor, sizes: Sequence[int], normalization: int) -> Tensor:
    count = torch.full((), math.prod(sizes), dtype=x.dtype)
    return x / (count.sqrt() if normalization == 1 else count) if normalization else x


@rule(aten._fft_c2c.default)
def complex_to_complex(z: Tensor, axes: Sequence[int], normalization: int, forward: bool) -> Tensor:
    sizes = [z.shape[axis] for axis in axes]
    return join(*(_scaled(part, sizes, normalization) for part in _along(axes, *parts(z), -1 if forward else 1)))


@rule(aten._fft_r2c.default)
def real_to_complex(x: Tensor, axes: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    sizes = [x.shape[axis] for axis in axes]
    kept = sizes[-1] // 2 + 1 if onesided else sizes[-1]
    real, imaginary = (part.narrow(axes[-1], 0, kept) for part in _along(axes[-1:], wide(x), None, -1))
    return join(*(_scaled(part, sizes, normalization) for part in _along(axes[:-1], real, imaginary, -1)))


@rule(aten._fft_c2r.default)
def complex_to_real(z: Tensor, axes: Sequence[int], normalization: int, size: int) -> Tensor:
    real, imaginary = (part.movedim(axes[-1], -1) for part in _along(axes[:-1], *parts(z), 1))
    steps = torch.arange(size)
    mirrored = 2 * steps > size
    index = torch.where(mirrored, size - steps, steps)
    x, _ = _transform(take(real, -1, index), take(imaginary, -1, index) * torch.where(mirrored, -1, 1), 1)
    return _scaled(x.movedim(-1, axes[-1]), [*(z.shape[axis] for axis in axes[:-1]), size], normalization)
