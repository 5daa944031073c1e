"""Quantized matrices: 8-bit or 4-bit codes in 32-bit words, and the scales that give them their values."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np
from msgspec import Struct, field

from anychip.core.dtypes import NUMPY, Array
from anychip.core.sizes import ceil_div, round_up
from anychip.support.threads import map_in_threads, threads_for
from anychip.weights import minifloats

Element = Literal["int4", "fp4", "int8", "fp8"]
PER_WORD = {"int4": 8, "fp4": 8, "int8": 4, "fp8": 4}
LARGEST = {"int8": 127.0, "fp8": 448.0}
MIN_PEAK = 1e-30  # stands in for a smaller one, so that a scale always has an inverse
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)  # by fp4 code
# For a code at the top of a word: the shift and the mask that put its size into an f32, and its exponent's bias.
MINIFLOATS = {"fp8": (4, 0x7F << 20, 7), "fp4": (6, 7 << 22, 1)}
# The elements that a thread rounds at a time. Fewer would fit a nearer cache, but every NumPy call takes the GIL.
_BLOCK = 1 << 19
_F16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # by their bits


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


def nearest(weight: Array | Sequence[Array], packing: Packing) -> PackedWeight:
    """Round to nearest (RTN) a weight, or several as if they were joined, one below the other.

    Every step is exact or correctly rounded, so that each machine makes the same codes. A NaN or an infinity gives a
    scale that is not finite.
    """
    pieces = [weight] if isinstance(weight, np.ndarray) else weight
    (row,) = {piece.shape[1:] for piece in pieces}
    tops = list(itertools.accumulate(map(len, pieces), initial=0))
    parts = {name: np.empty(shape, NUMPY[dtype]) for name, (dtype, shape) in packing.parts((tops[-1], *row)).items()}
    step = max(_BLOCK // math.prod(row), 1)
    blocks = [
        (top + start, piece[start : start + step])
        for top, piece in zip(tops, pieces, strict=False)
        for start in range(0, len(piece), step)
    ]

    def fill(block: tuple[int, Array]) -> None:
        top, rows = block
        with np.errstate(all="ignore"):
            made = (_by_group if packing.group else _by_row)(rows, packing)
            for name, part in parts.items():
                part[top : top + len(rows)] = made[name]

    map_in_threads(fill, blocks, threads_for(tops[-1] // step))
    return PackedWeight(packing, parts)


def _widened(rows: Array, width: int) -> tuple[Array, Array]:
    """An f32 matrix of `rows`, padded with zeros, and a spare one. They are one allocation, which malloc reuses."""
    matrix, spare = np.empty((2, len(rows), width), np.float32)
    rows, inputs = np.moveaxis(rows, 1, -1).reshape(len(rows), -1), math.prod(rows.shape[1:])
    if rows.dtype == np.float16:  # NumPy's cast takes twice as long
        _F16.take(rows.view(np.uint16), out=matrix[:, :inputs], mode="wrap")
    else:
        matrix[:, :inputs] = rows
    matrix[:, inputs:] = 0
    return matrix, spare


def _by_row(rows: Array, packing: Packing) -> dict[str, Array]:
    matrix, sizes = _widened(rows, packing.padded(math.prod(rows.shape[1:])))
    np.abs(matrix, out=sizes)
    scales = np.maximum(sizes.max(1), np.float32(MIN_PEAK)) / np.float32(LARGEST[packing.element])
    if packing.element == "fp8":
        sizes /= scales[:, None]
        return {"codes": minifloats.encode(sizes, np.signbit(matrix), "fp8", matrix).view("<i4"), "scales": scales}
    matrix /= scales[:, None]
    codes = np.rint(matrix, out=matrix).astype(np.int8)
    return {"codes": codes.view("<i4"), "scales": scales} | ({"sums": codes.sum(1, np.int32)} if packing.rounds else {})


def _by_group(rows: Array, packing: Packing) -> dict[str, Array]:
    """NumPy is slow along a short axis, so the work is done on [rows, place in the group, groups]."""
    inputs = math.prod(rows.shape[1:])
    group, groups = min(packing.group, packing.padded(inputs)), packing.groups(inputs)
    spare, levels = (each.reshape(len(rows), group, groups) for each in _widened(rows, group * groups))
    levels[...] = spare.reshape(len(rows), groups, group).swapaxes(1, 2)
    if packing.element == "fp4":  # as in the MX formats, a scale is the power of two that puts the peak in 4 to 8
        negative, peaks = np.signbit(levels), np.maximum(np.abs(levels, out=levels).max(1), np.float32(MIN_PEAK))
        made = {"scales": (peaks.view(np.int32) & 0x7F800000).view(np.float32) / 4}
        levels /= made["scales"][:, None]
        codes = minifloats.encode(levels.clip(0, 6, out=levels), negative, "fp4", spare)
    else:
        # Integers compare faster. The greatest unsigned one is the lowest negative float, if the group has any.
        low, high = (levels.view(kind).max(1).view(np.float32) for kind in (np.uint32, np.int32))
        made = dict(zip(("scales", "zeros"), grid(low, high, packing), strict=True))
        levels /= made["scales"][:, None]
        np.rint(levels, out=levels)
        levels += made["zeros"][:, None]
        codes = levels.clip(*code_range(packing), out=levels).astype(np.int8)
    codes[:, inputs - (groups - 1) * group :, -1] = 0
    made |= {"sums": codes.sum((1, 2), np.int32)} if packing.rounds else {}
    if packing.per_word == 8:
        codes = (codes[:, ::2] & 15) | (codes[:, 1::2] * 16)
    words = np.ascontiguousarray(codes.swapaxes(1, 2)).reshape(len(rows), -1).view("<i4")
    return made | {"codes": words[:, : ceil_div(inputs, packing.per_word)]}


def code_range(packing: Packing) -> tuple[int, int]:
    half = 1 << (32 // packing.per_word - 1)
    return -half, half - 1


def grid(low: Array, high: Array, packing: Packing) -> tuple[Array, Array]:
    """Scales and zeros, in f32, whose codes reach from `low` to `high`. Zero is always on the grid."""
    (minimum, maximum), low, high = code_range(packing), np.minimum(low, 0), np.maximum(high, 0)
    steps = np.maximum(high / np.float32(maximum - minimum) - low / np.float32(maximum - minimum), np.float32(MIN_PEAK))
    scales = steps.astype(NUMPY[packing.scales]).astype(np.float32)
    return scales, (minimum - np.rint(low / scales)).clip(minimum, maximum)
