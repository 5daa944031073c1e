"""Convolution: depthwise, by Winograd's method, or else as an implicit GEMM (im2col), with a row for each pixel.

Only one tile's rows of that product exist at a time.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from anychip.core.records import replace
from anychip.core.sizes import ceil_div, round_up
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Buffer, Matrix
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import fill
from anychip.kernels.dsl.values import Index, Value, at_least, at_most, where
from anychip.kernels.features import FLOATS, SLIDES
from anychip.kernels.launch import (
    EMPTY,
    Candidates,
    Declined,
    Launch,
    decline_long_window,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Convolution
from anychip.kernels.vector.epilogue import EPILOGUES
from anychip.kernels.vector.gemm import TILE_ROWS, Gemm, Rows, Tile, Tiling, even_depth, tiled_configs
from anychip.kernels.vector.matmul import DenseRows
from anychip.kernels.vector.packed import PACKINGS, decline_rounded, inputs_per_word, operands
from anychip.kernels.vector.panels import PANEL, Slab
from anychip.kernels.vector.windows import depthwise
from anychip.kernels.vector.winograd import suits_winograd, winograd

_PIXELS = ("batch", "out_height", "out_width")
_MAX_TAPS = 128  # that are read in place: each has an offset on the stack, for every row of a block
_LINE = 1024  # elements, at most, of a line that is staged
_FEATURES = (FLOATS, *SLIDES, *EPILOGUES, *PACKINGS, "groups", "residual_first", "unpadded")


def _is_depthwise(site: Convolution, unit: VectorUnit) -> bool:
    """Or nearly: a vector holds several whole groups."""
    members = site.channels // site.groups
    fits = members < unit.lanes and unit.lanes % max(members, 1) == 0 and (site.groups > 1 or members == 1)
    return site.channels == site.outputs and fits and not site.packing


def _decline(site: Convolution, unit: VectorUnit) -> Declined | None:
    if not site.channels or not site.outputs:
        return EMPTY
    terms = site.channels // site.groups * site.down.taps * site.across.taps
    return decline_long_window(terms) if _is_depthwise(site, unit) else decline_rounded(site.packing, terms, unit)


def _configs(site: Convolution, unit: VectorUnit) -> Candidates:
    fixed = site.packing or _is_depthwise(site, unit) or _decline(site, unit)
    return {} if fixed else tiled_configs(partial(_as_product, site, unit))


@register(Convolution, "vector", supports=_FEATURES, configs=_configs)
def convolution(site: Convolution, unit: VectorUnit) -> Launch | Declined:
    if declined := _decline(site, unit):
        return declined
    if _is_depthwise(site, unit):
        return depthwise(site, unit)
    return winograd(site, unit) if suits_winograd(site) and not site.packing else _as_product(site, unit, Tiling())


def _as_product(site: Convolution, unit: VectorUnit, tiling: Tiling) -> Launch:
    if site.groups > 1 and (lanes := math.gcd(site.outputs // site.groups, PANEL)) < unit.lanes:
        unit = VectorUnit(lanes, unit.registers)  # a vector of sums must not span two groups
    if site.packing and site.packing.rounds:
        site = replace(site, channels=site.channels // inputs_per_word(unit))
    f, channels = Function(unit, site.sizes), site.channels // site.groups
    # A run is as much of a window as is contiguous in `x`.
    run_taps = site.across.taps if site.groups == 1 and site.across.dilation == 1 else 1
    inputs = (taps := site.down.taps * site.across.taps) * channels
    x, panels = operands(f, site, inputs, paired=run_taps * channels % 2 == 0)
    product = Gemm(f, site, tiling, panels, site.groups)
    whole_lines = run_taps == site.across.taps and site.groups == 1
    if site.pointwise:
        rows: Rows = DenseRows(f, x, product, _PIXELS)
    elif whole_lines and inputs <= product.max_depth and channels < PANEL:
        rows = _Lines(f, site, x, product)
    elif x.dtype == panels.operand and channels >= PANEL and taps <= _MAX_TAPS and channels % panels.step == 0:
        rows = _Taps(f, site, x, product)
    else:
        rows = _Windows(f, site, x, product, run_taps)
    return product.launch("vector.convolution", rows)


class _Lines(Rows):
    """The GEMM's rows for the few channels of a first layer.

    A block is part of a line, and its windows are read in a padded copy.
    """

    def __init__(self, f: Function, site: Convolution, x: Buffer, product: Gemm) -> None:
        self.f, self.site, self.depth = f, site, product.inputs
        self.lanes, self.step = product.per_lane * f.lanes, site.across.stride * site.channels
        self.run = site.across.taps * site.channels
        self.pixels = TILE_ROWS * min(max(_LINE // self.step // TILE_ROWS, 1), 20)
        self.pitch = round_up((self.pixels - 1) * self.step + self.run, self.lanes)
        self.staged = f.stack(site.down.taps * self.pitch, product.panels.operand)
        self.source, self.target = (each.raw() if product.per_lane == 2 else each for each in (x, self.staged))

    def count(self, size: Callable[[str], Any]) -> Any:
        return size("out_width")

    def blocks(self, size: Callable[[str], Any], tallest: int) -> Any:
        return size("batch") * size("out_height") * ceil_div(size("out_width"), self.pixels)

    def begin(self, number: Value, tallest: int, group: Index) -> tuple[Value, Value]:
        f, site, parts = self.f, self.site, ceil_div(self.f.size("out_width"), self.pixels)
        above, first = number // parts, number % parts * self.pixels
        image, top = above // f.size("out_height"), above % f.size("out_height") * site.down.stride - site.down.padding
        height, width = at_most(f.size("out_width") - first, self.pixels), f.size("width") * site.channels
        left = first * self.step - site.across.padding * site.channels
        for tap in f.range(0, site.down.taps):
            line = top + tap * site.down.dilation
            source = self.source.by(self.lanes) + ((image * f.size("height") + line) * width + left)
            high = where((line > -1) & (line < f.size("height")), width - left, 0)
            _copy_between(
                f, source, self.target + tap * self.pitch, (height - 1) * self.step + self.run, 0 - left, high
            )
        return above * f.size("out_width") + first, height

    def slabs(self) -> Iterator[Slab]:
        yield Slab(0, self.run, self.site.down.taps)

    def tile(self, slab: Slab, row: Value, count: Value) -> Tile:
        return lambda n, run: self.staged + (row * self.step + run * self.pitch) + n * self.step


def _copy_between(f: Function, source: Buffer, target: Buffer, length: Index, low: Value, high: Value) -> None:
    """Copy whole vectors, with zeros outside `low` to `high`."""
    before, end = (at_least(bound, -1).cast("index_cast", "i32") for bound in (low - 1, at_most(high, length)))
    for start in f.range(0, length, source.lanes):
        places = f.positions(start, source.lanes)
        target.store(start, source.load(start, (places > before) & (places < end)))


def _corner(f: Function, site: Convolution, number: Value) -> tuple[Value, Value, Value]:
    """Where the window of one pixel of the result starts: its offset in `x`, its line and its column."""
    above, column = number // f.size("out_width"), number % f.size("out_width")
    image, line = above // f.size("out_height"), above % f.size("out_height")
    line, column = (n * slide.stride - slide.padding for n, slide in ((line, site.down), (column, site.across)))
    return ((image * f.size("height") + line) * f.size("width") + column) * site.channels, line, column


def _slabs(f: Function, inputs: int, run: int, part: int) -> Iterator[Slab]:
    """Runs that are too deep for one slab, in parts."""
    for start in f.range(0, inputs, run):
        for offset in f.range(0, run, part):
            yield Slab(start + offset, at_most(run - offset, part))


class _Taps(Rows):
    """The GEMM's rows without a copy.

    Each tap's channels are read where they are. A tap outside the image reads zeros on the stack.
    """

    def __init__(self, f: Function, site: Convolution, x: Buffer, product: Gemm) -> None:
        self.f, self.site, self.x, self.inputs = f, site, x, product.inputs
        self.channels, self.taps = site.channels // site.groups, site.down.taps * site.across.taps
        self.part = min(even_depth(self.channels, product.max_depth), self.channels)
        self.runs = ceil_div(self.taps, ceil_div(self.taps, max(product.max_depth // self.channels, 1)))
        self.depth = self.runs * self.part
        self.zeros = f.stack(round_up(self.channels, f.lanes), x.dtype)

    def count(self, size: Callable[[str], Any]) -> Any:
        return math.prod(map(size, _PIXELS))

    def begin(self, number: Value, tallest: int, group: Index) -> tuple[Value, Value]:
        f, site, (top, height) = self.f, self.site, super().begin(number, tallest, group)
        self.offsets = f.stack(tallest * self.taps, "index")  # in `x`, or -1
        fill(f, self.zeros, round_up(self.channels, f.lanes), self.x.blank)
        for row in f.range(0, height):
            start, first_line, first_column = _corner(f, site, top + row)
            for tap in f.range(0, self.taps):
                down = tap // site.across.taps * site.down.dilation
                across = tap % site.across.taps * site.across.dilation
                line, column = first_line + down, first_column + across
                inside = (line > -1) & (line < f.size("height")) & (column > -1) & (column < f.size("width"))
                offset = start + (down * f.size("width") + across) * site.channels + group * self.channels
                self.offsets.store(row * self.taps + tap, where(inside, offset, -1))
        return top, height

    def slabs(self) -> Iterator[Slab]:
        if self.part < self.channels:
            yield from _slabs(self.f, self.inputs, self.channels, self.part)
            return
        for tap in self.f.range(0, self.taps, self.runs):
            yield Slab(tap * self.channels, self.channels, at_most(self.taps - tap, self.runs))

    def tile(self, slab: Slab, row: Value, count: Value) -> Tile:
        first = self.f.value(slab.first)
        offsets = self.offsets + (row * self.taps + first // self.channels)

        def start(n: int, run: Value) -> Buffer:
            offset = offsets[run + n * self.taps]
            return (self.x + offset).unless(offset < 0, self.zeros) + first % self.channels

        return start

    def depth_of(self, slab: Slab, row: Value, height: int, run: Value) -> Index:
        """A dilated window is often outside the image for a whole tile."""
        if max(self.site.down.dilation, self.site.across.dilation) == 1:
            return slab.depth
        offsets = self.offsets + (row * self.taps + self.f.value(slab.first) // self.channels + run)
        outside = functools.reduce(operator.and_, (offsets[n * self.taps] < 0 for n in range(height)))
        return where(outside, 0, self.f.value(slab.depth))


class _Windows(Rows):
    """The GEMM's rows by im2col.

    A tile's windows are copied, and perhaps widened. A slab is several whole runs, or a part of one.
    """

    def __init__(self, f: Function, site: Convolution, x: Buffer, product: Gemm, run_taps: int) -> None:
        self.f, self.site, self.run_taps, self.inputs = f, site, run_taps, product.inputs
        self.channels = site.channels // site.groups
        self.run = run_taps * self.channels
        self.part = min(even_depth(self.run, product.max_depth), self.run)
        self.runs = min(max(product.max_depth // self.run, 1), self.inputs // self.run)
        self.depth = self.runs * self.part
        self.lanes = product.per_lane * f.lanes
        pitch = round_up(self.depth + self.lanes, self.lanes)  # the last vector of a run may overhang it
        staged = f.stack(TILE_ROWS * pitch, product.panels.operand)
        self.staged = Matrix(staged, pitch)
        self.source, self.target = (each.raw() if product.per_lane == 2 else each for each in (x, staged))

    def count(self, size: Callable[[str], Any]) -> Any:
        return math.prod(map(size, _PIXELS))

    def begin(self, number: Value, tallest: int, group: Index) -> tuple[Value, Value]:
        f, site, (top, height) = self.f, self.site, super().begin(number, tallest, group)
        # For each row of the block: where its window starts in `x`, and that pixel's line and column.
        self.starts, self.lines, self.columns = (f.stack(tallest, "index") for _ in range(3))
        for row in f.range(0, height):
            start, line, column = _corner(f, site, top + row)
            self.starts.store(row, start + group * self.channels)
            self.lines.store(row, line)
            self.columns.store(row, column)
        return top, height

    def slabs(self) -> Iterator[Slab]:
        if self.part == self.run:
            for first in self.f.range(0, self.inputs, self.depth):
                yield Slab(first, at_most(self.inputs - first, self.depth))
            return
        yield from _slabs(self.f, self.inputs, self.run, self.part)

    def tile(self, slab: Slab, row: Value, count: Value) -> Tile:
        f, site, whole = self.f, self.site, self.part == self.run
        per_line, first = site.across.taps // self.run_taps, f.value(slab.first)
        offset, length = (0, self.run) if whole else (first % self.run, slab.depth)
        for place in f.range(0, slab.depth, self.run):
            number = (first + place) // self.run
            down, across = number // per_line * site.down.dilation, number % per_line * site.across.dilation
            shift = (down * f.size("width") + across) * site.channels + offset
            for n in f.range(0, count):
                line, column = self.lines[row + n] + down, self.columns[row + n] + across
                # The run's elements from `low` up to `high` are inside the image.
                low, high = -1 * column * self.channels, (f.size("width") - column) * self.channels
                high = where((line > -1) & (line < f.size("height")), high, low)
                source = self.source + (self.starts[row + n] + shift)
                self._copy(source, self.target + (n * self.staged.pitch + place), length, low - offset, high - offset)
        return lambda n, _: self.staged.row(n)

    def _copy(self, source: Buffer, target: Buffer, length: Index, low: Value, high: Value) -> None:
        """Copy a run, with zeros outside `low` to `high`."""
        f, source = self.f, source.by(self.lanes)
        inside = (low < 1) & (high > length - 1)
        with f.when(inside):
            for start, mask in f.vectors(
                length, self.lanes, exact=self.run % self.lanes == self.part % self.lanes == 0
            ):
                target.store(start, source.load(start, mask))
        with f.when(~inside):
            _copy_between(f, source, target, length, low, high)
