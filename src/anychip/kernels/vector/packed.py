"""Quantized weights in panels of 32-bit words, so that one vector holds a few codes for each of its outputs."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from anychip.core.target import VectorUnit
from anychip.kernels import features
from anychip.kernels.dsl.buffers import Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import add_outer_product
from anychip.kernels.dsl.values import Index, Value, at_most, dot_integers, fma
from anychip.kernels.launch import Declined, decline_overflow
from anychip.kernels.sites import Convolution, Linear
from anychip.kernels.vector.panels import PANEL, FloatPanels, Panels, Slab, Step
from anychip.weights.layouts import PANELS
from anychip.weights.packing import MINIFLOATS, Packing

_OFFSET = 128  # VNNI wants one side unsigned
PACKINGS = (*features.PACKINGS, "packing.rounds")


def decline_rounded(packing: Packing | None, terms: int, unit: VectorUnit) -> Declined | None:
    if packing and packing.rounds and (packing.element != "int8" or not unit.integer_dot):
        return Declined(f"this processor has no {packing.element} dot products")
    return decline_overflow(packing, terms)


def inputs_per_word(unit: VectorUnit) -> int:
    """How many rounded inputs a word holds.

    Without an instruction for bytes they are 16 bits wide, since `vpmaddubsw` saturates.
    """
    return 2 if unit.integer_dot == "pairs" else 4


def input_offset(unit: VectorUnit) -> int:
    return _OFFSET if unit.integer_dot == "unsigned bytes" else 0


def operands(f: Function, site: Linear | Convolution, inputs: int, paired: bool) -> tuple[Buffer, Panels]:
    """Bind both sides of a product. Rounded inputs are counted in words."""
    if site.packing and site.packing.rounds:
        x = f.input("x", "i32", blank=-0x7F7F7F80 if input_offset(f.unit) else 0)
        return x, IntegerPanels(f, inputs, isinstance(site, Convolution) and not site.pointwise)
    x = f.input("x", site.dtype)
    if site.packing is None:
        return x, FloatPanels(f, site.dtype, inputs, paired)
    return x, DecodedPanels(
        f, site.packing, inputs, site.dtype == "bf16" and f.unit.bf16_dot and isinstance(site, Linear)
    )


def _in_panels(matrix: Buffer, width: int, output: Value, column: Index) -> Buffer:
    return matrix + ((output // PANEL * width + column) * PANEL + output % PANEL)


class DecodedPanels(Panels):
    """Quantized weights that are dequantized in registers.

    Codes become f32 for the usual multiply-adds. Tall tiles may take them `in_pairs` of bf16.
    """

    laborious = True

    def __init__(self, f: Function, packing: Packing, inputs: int, in_pairs: bool) -> None:
        self.f, self.packing, self.inputs, self.pitch = f, packing, inputs, PANEL // packing.per_word
        self.step = math.gcd(packing.group, 64) if packing.group else packing.per_word  # and within one group
        self.note, self.codes = f", {packing.element} weights", f.input("weight", "i32", PANELS)
        self.scales = f.input("scales", packing.scales, PANELS) if packing.group else f.input("scales", packing.scales)
        if in_pairs:
            self.operand, self.note = "bf16", f"{self.note}, bf16 dot products"
        self.zeros = f.input("zeros", "i8", PANELS) if packing.zeros else None

    def at(self, output: Value, input: Index) -> Buffer:
        return _in_panels(self.codes, self.inputs // self.packing.per_word, output, input // self.packing.per_word)

    def weights(self, slab: Slab, outputs: Sequence[Value], carry: list[Value]) -> Iterator[Step]:
        f, per_word, group = self.f, self.packing.per_word, self.packing.group
        columns = [self.at(output, slab.first) for output in outputs]
        for start in f.range(0, slab.depth if group else 1, self.step, carry):
            grids = [self._grid(output, (slab.first + start) // group) if group else None for output in outputs]
            for first in f.range(
                start, at_most(start + self.step, slab.depth) if group else slab.depth, per_word, carry
            ):
                words = [column.load(first * self.pitch) for column in columns]
                for n in range(per_word):
                    numbers = zip((self._decode(word, n) for word in words), grids, strict=True)
                    yield first, n, [fma(number, *grid) if grid else number for number, grid in numbers]

    def _grid(self, output: Value, group: Value) -> tuple[Value, Value]:
        """The factor and then the addend that dequantize a code."""
        scale, zero = self.scale_and_zero(output, group)
        return scale, -zero * scale

    def scale_and_zero(self, output: Value, group: Value, ahead: int = 0) -> tuple[Value, Value]:
        """A group's scales and zero points. Those that are `ahead` outputs further on are prefetched."""
        groups = self.packing.groups(self.inputs)
        places = [_in_panels(part, groups, output, group) for part in (self.scales, self.zeros) if part]
        for place in places if ahead else ():
            place.prefetch(ahead * groups)
        return places[0].load(), places[1].load().cast("sitofp", "f32") if self.zeros else self.f.splat(0)

    def _decode(self, words: Value, position: int) -> Value:
        bits = 32 // self.packing.per_word
        top = words << 32 - bits * (position + 1)
        if self.packing.element.startswith("int"):
            return top.signed_shift(32 - bits).cast("sitofp", "f32")
        # Read as a normal number, a subnormal code is too large. No subnormal f32 is made: workers flush them to zero.
        shift, mask, bias = MINIFLOATS[self.packing.element]
        normal = (((top >> shift) & mask) + (127 - bias << 23)).cast("bitcast", "f32")
        size = at_most(normal, fma(normal, 2, -(2.0 ** (1 - bias))))
        return (size.cast("bitcast", "i32") | top & -(1 << 31)).cast("bitcast", "f32")

    def scaled(self, row: Index, output: Index, total: Value, mask: Value | None) -> Value:
        return total if self.packing.group else total * self.scales.by(total.type.lanes).load(output, mask)


class IntegerPanels(Panels):
    """Weights for integer dot products with rows from the rounding kernel, whose scales are by row, or by image."""

    operand = sums = "i32"

    def __init__(self, f: Function, inputs: int, by_image: bool) -> None:
        self.f, self.inputs, self.by_image, self.step = f, inputs, by_image, 4 // inputs_per_word(f.unit)
        self.pitch, self.laborious = PANEL // self.step, self.step == 2
        self.note = f", int8 dot products of {f.unit.integer_dot}"
        self.row_scales, self.codes = f.input("row_scales", "f32"), f.input("weight", "i32", PANELS)
        self.scales = f.input("scales", "f32")
        self.code_sums = f.input("sums", "i32") if input_offset(f.unit) else None

    def at(self, output: Value, input: Index) -> Buffer:
        return _in_panels(self.codes, self.inputs // self.step, output, input // self.step)

    def weights(self, slab: Slab, outputs: Sequence[Value], carry: list[Value]) -> Iterator[Step]:
        columns = [self.at(output, slab.first) for output in outputs]
        for first in self.f.range(0, slab.depth, self.step, carry):
            for half in range(self.step):
                yield first, half, [self._widened(column.load(first * self.pitch), half) for column in columns]

    def add(self, totals: list[Value], inputs: Sequence[Buffer], weights: Sequence[Value]) -> None:
        add_outer_product(totals, (row[0] for row in inputs), weights, partial(dot_integers, self.f.unit.integer_dot))

    def settled(self, total: Value) -> Value:
        return total.signed_shift(8) if self.step == 2 else total

    def _widened(self, words: Value, half: int) -> Value:
        """The even or the odd bytes, times 256, which takes one instruction. A slab of 256 words cannot overflow."""
        if self.step == 1:
            return words
        pairs = words.as_vector_of("i16")
        return (pairs & -0x100 if half else pairs << 8).as_vector_of("i32")

    def scaled(self, row: Index, output: Index, total: Value, mask: Value | None) -> Value:
        f, lanes = self.f, total.type.lanes
        if self.code_sums:
            total -= self.code_sums.by(lanes).load(output, mask) * _OFFSET
        scale = self.row_scales[row // (f.size("out_height") * f.size("out_width")) if self.by_image else row]
        return total.cast("sitofp", "f32") * scale * self.scales.by(lanes).load(output, mask)
