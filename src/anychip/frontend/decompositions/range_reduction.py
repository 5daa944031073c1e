"""Payne-Hanek range reduction of an angle: its mantissa times the digits of 1 / (2 pi) that matter at its exponent."""

import functools
import math
from typing import Any

import sympy
import torch
from torch import Tensor

from anychip.frontend.decompositions.arithmetic import bits

_LIMB, _MASK = 24, (1 << 24) - 1  # bits of an f64 that are multiplied at a time


def quadrant_and_rest(size: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest count of right angles, modulo 4, and what is left. `size` is in f32 or f64, and not negative."""
    quadrant, rest = (_of_double if size.dtype == torch.float64 else _of_single)(bits(size).long())
    return torch.where(size < 0.75, 0, quadrant.int()), torch.where(size < 0.75, size, rest)


@functools.cache
def _digits(width: int, count: int) -> list[int]:
    """The digits of 1 / (2 pi), `width` bits each."""
    whole = int((2 ** (width * count) / (2 * sympy.pi)).evalf(width * count))
    return [whole >> width * n & (1 << width) - 1 for n in reversed(range(count))]


def _of_single(pattern: Tensor) -> tuple[Tensor, Tensor]:
    digits, start = [0, 0, *_digits(32, 6)], ((pattern >> 23) - 86).clamp(min=0)
    word, shift = start >> 5, start & 31
    high, low = torch.zeros_like(pattern), torch.zeros_like(pattern)
    for n in range(1, 6):
        both = digits[n] << 32 | digits[n + 1]
        high = torch.where(word == n, both - (both >> 63 << 64), high)
        low = torch.where(word == n, digits[n + 2], low)
    turns = (pattern & 0x7FFFFF | 0x800000) * (high << shift | low >> (32 - shift))  # in units of 2 ** -64
    quadrant = (turns + 2**61) >> 62
    rest = (turns - (quadrant << 62)).float() * (2 * math.pi / 2**64)
    return quadrant, torch.where((pattern >> 23) & 255 == 255, math.nan, rest)


def _of_double(pattern: Tensor) -> tuple[Tensor, Tensor]:
    """Long multiplication, of which six limbs after the point are kept."""
    mantissa, start = pattern & (1 << 52) - 1 | 1 << 52, ((pattern >> 52) - 1075 + 3 * _LIMB).clamp(min=0)
    word = start * 2731 >> 16  # start // 24
    shift = start - word * _LIMB
    upper = mantissa >> (_LIMB - shift)
    limbs = [mantissa << shift & _MASK, upper & _MASK, upper >> _LIMB & _MASK, upper >> 2 * _LIMB]
    digits: list[Any] = [0, 0, 0, *_digits(_LIMB, 69)]
    for step in (32, 16, 8, 4, 2, 1):  # leaves the nine from `word` on
        moves = word & step != 0
        digits = [torch.where(moves, digits[n + step], digits[n]) for n in range(step + 8)]
    columns, carry = list[Tensor](), torch.zeros_like(pattern)
    for place in reversed(range(6)):
        total = sum((limb * digits[place + n] for n, limb in enumerate(limbs)), carry)
        columns, carry = [total & _MASK, *columns], total >> _LIMB
    quadrant = (columns[0] + (1 << _LIMB - 3)) >> _LIMB - 2
    columns[0] = columns[0] - (quadrant << _LIMB - 2)
    high, middle, low = ((columns[n] * (1 << _LIMB) + columns[n + 1]).double() for n in (0, 2, 4))
    rest = (high + middle * 2.0**-48 + low * 2.0**-96) * (2 * math.pi / 2**48)
    return quadrant, torch.where((pattern >> 52) & 2047 == 2047, math.nan, rest)
