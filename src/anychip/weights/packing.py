"""Quantized matrices: 8-bit or 4-bit codes in 32-bit words, and the scales that give them their values."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from msgspec import Struct, field

from anychip.core.dtypes import NUMPY, Array
from anychip.core.sizes import ceil_div, round_up

Element = Literal["int4", "fp4", "int8", "fp8"]
PER_WORD = {"int4": 8, "fp4": 8, "int8": 4, "fp8": 4}
LARGEST = {"int8": 127.0, "fp8": 448.0}
MIN_PEAK = 1e-30  # stands in for a smaller one, so that a scale always has an inverse
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)  # by fp4 code
# For a code at the top of a word: the shift and the mask that put its size into an f32, and its exponent's bias.
MINIFLOATS = {"fp8": (4, 0x7F << 20, 7), "fp4": (6, 7 << 22, 1)}
_CHUNK, _MAX_THREADS = 1 << 21, 8  # elements that a thread works on at a time


class Packing(Struct, frozen=True, forbid_unknown_fields=True):
    """The format of a quantized weight.

    A weight is `(code - zero) * scale`. Integer codes are signed, fp8 is e4m3 and fp4 is e2m1. A word's first code is
    lowest.

    The parts are `codes`, i32 [outputs, words], with each row padded to whole words; `scales` and perhaps `zeros`, i8,
    both [outputs, groups], or [outputs] if `group` is 0; and for rounded int8 inputs `sums`, i32, of each row's codes.
    A convolution's row runs over height, width and channels.
    """

    element: Element = field(name="element")
    # Inputs that share a scale: a multiple of 8. The last group may be short.
    group: int = field(name="group", default=0)
    scales: str = field(name="scales", default="f32")
    zeros: bool = field(name="zeros", default=False)
    rounds: bool = field(name="rounds", default=False)  # the layer's inputs are rounded to `element` too

    @property
    def per_word(self) -> int:
        return PER_WORD[self.element]

    def padded(self, inputs: int) -> int:
        return round_up(inputs, self.per_word)

    def groups(self, inputs: int) -> int:
        return ceil_div(inputs, self.group) if self.group else 1

    def parts(self, shape: tuple[int, ...]) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and shape of each, for a weight of `shape`."""
        outputs, inputs = shape[0], math.prod(shape[1:])
        grid = (outputs, self.groups(inputs)) if self.group else (outputs,)
        parts = {"codes": ("i32", (outputs, self.padded(inputs) // self.per_word)), "scales": (self.scales, grid)}
        parts |= {"zeros": ("i8", grid)} if self.zeros else {}
        return parts | ({"sums": ("i32", (outputs,))} if self.rounds and self.element == "int8" else {})

    def size(self, shape: tuple[int, ...]) -> int:
        return sum(NUMPY[dtype].itemsize * math.prod(its) for dtype, its in self.parts(shape).values())


MXFP4 = Packing("fp4", 32, "bf16")  # its scales are powers of two


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A quantized weight: its codes, scales and zero points."""

    packing: Packing
    parts: dict[str, Array]
    multipliers: Array | None = None  # for the inputs, before they are rounded. The weight is divided by them.
    order: Array | None = None  # of the inputs, in a row of codes

    @property
    def arrays(self) -> dict[str, Array]:
        others = {"multipliers": self.multipliers, "order": self.order}
        return self.parts | {name: array for name, array in others.items() if array is not None}

    @staticmethod
    def of(packing: Packing, codes: Array, scales: Array, zeros: Array | None = None) -> "PackedWeight":
        """Pack codes. `codes` is a matrix of i8."""
        parts = {"codes": pack(codes, packing), "scales": scales.astype(NUMPY[packing.scales])}
        parts |= {} if zeros is None else {"zeros": zeros.astype(np.int8)}
        if "sums" in packing.parts(codes.shape):
            parts["sums"] = codes.sum(1, dtype=np.int32)
        return PackedWeight(packing, parts)

    @staticmethod
    def joined(pieces: "list[PackedWeight]") -> "PackedWeight":
        """One below the other."""
        parts = {name: np.concatenate([piece.parts[name] for piece in pieces]) for name in pieces[0].parts}
        return PackedWeight(pieces[0].packing, parts)

    def values(self, shape: tuple[int, ...]) -> Array:
        """The dequantized weight, in f32, with the axes in PyTorch's order."""
        inputs, values = math.prod(shape[1:]), unpack(self.parts["codes"], self.packing)
        values = values[:, :inputs]
        if self.packing.zeros:
            values -= _spread(self.parts["zeros"], self.packing, inputs)
        values *= _spread(self.parts["scales"], self.packing, inputs)
        return np.moveaxis(values.reshape(shape[0], *shape[2:], shape[1]), -1, 1)


def _spread(by_group: Array, packing: Packing, inputs: int) -> Array:
    wide = by_group.astype(np.float32)
    return wide.repeat(min(packing.group, inputs), 1)[:, :inputs] if packing.group else wide[:, None]


def pack(codes: Array, packing: Packing) -> Array:
    padded = np.zeros((len(codes), packing.padded(codes.shape[1])), np.uint8)
    padded[:, : codes.shape[1]] = codes.view(np.uint8)
    return ((padded[:, ::2] & 15) | (padded[:, 1::2] << 4) if packing.per_word == 8 else padded).view("<i4")


def unpack(words: Array, packing: Packing) -> Array:
    """Each code's number, in f32."""
    octets = np.ascontiguousarray(words).view(np.int8)
    if packing.per_word == 8:
        octets = np.stack([(octets << 4) >> 4, octets >> 4], -1).reshape(len(words), -1)
    if packing.element == "fp4":
        return E2M1[octets]
    if packing.element == "fp8":
        numbers: Array = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        return numbers[octets.view(np.uint8)]
    return octets.astype(np.float32)


def nearest(weight: Array, packing: Packing) -> PackedWeight:
    """Round to nearest (RTN). Every step is exact or correctly rounded, so that each machine makes the same codes."""
    step = max(_CHUNK // math.prod(weight.shape[1:]), 1)
    if len(weight) <= step:
        return _nearest(weight, packing)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        pieces = pool.map(lambda top: _nearest(weight[top : top + step], packing), range(0, len(weight), step))
        return PackedWeight.joined(list(pieces))


@np.errstate(all="ignore")
def _nearest(weight: Array, packing: Packing) -> PackedWeight:
    matrix = np.moveaxis(weight, 1, -1).reshape(len(weight), -1).astype(np.float32)
    if not packing.group:
        scales = np.maximum(np.abs(matrix).max(1), np.float32(MIN_PEAK)) / np.float32(LARGEST[packing.element])
        kind: Any = ml_dtypes.float8_e4m3fn if packing.element == "fp8" else np.int8
        levels = matrix / scales[:, None]
        return PackedWeight.of(
            packing, (np.rint(levels) if kind is np.int8 else levels).astype(kind).view(np.int8), scales
        )
    starts, inputs = np.arange(0, matrix.shape[1], packing.group), matrix.shape[1]
    if packing.element == "fp4":  # as in the MX formats, a scale is the power of two that puts the peak in 4 to 8
        exponents = np.frexp(np.maximum(np.maximum.reduceat(np.abs(matrix), starts, 1), np.float32(MIN_PEAK)))[1]
        scales = np.ldexp(np.float32(1), exponents - 3)
        levels = (matrix / _spread(scales, packing, inputs)).clip(-6, 6)
        return PackedWeight.of(packing, levels.astype(ml_dtypes.float4_e2m1fn).view(np.int8), scales)
    scales, zeros = grid(np.minimum.reduceat(matrix, starts, 1), np.maximum.reduceat(matrix, starts, 1), packing)
    codes = np.rint(matrix / _spread(scales, packing, inputs)) + _spread(zeros, packing, inputs)
    return PackedWeight.of(packing, codes.clip(*code_range(packing)).astype(np.int8), scales, zeros)


def code_range(packing: Packing) -> tuple[int, int]:
    half = 1 << (32 // packing.per_word - 1)
    return -half, half - 1


def grid(low: Array, high: Array, packing: Packing) -> tuple[Array, Array]:
    """Scales and zeros, in f32, whose codes reach from `low` to `high`. Zero is always on the grid."""
    (minimum, maximum), low, high = code_range(packing), np.minimum(low, 0), np.maximum(high, 0)
    steps = np.maximum(high / np.float32(maximum - minimum) - low / np.float32(maximum - minimum), np.float32(MIN_PEAK))
    scales = steps.astype(NUMPY[packing.scales]).astype(np.float32)
    return scales, (minimum - np.rint(low / scales)).clip(minimum, maximum)
