"""Depthwise convolution and pooling: each channel of the result comes from a window on that channel alone.

A convolution whose groups lie within one vector is done in the same way.

A task makes a few lines of the result. It takes a line in tiles of neighbouring pixels, which share their loads.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Value, at_least, at_most, fma, shuffle, where
from anychip.kernels.launch import Launch, Sizes
from anychip.kernels.sites import Convolution, Pooling
from anychip.kernels.vector.epilogue import Epilogue
from anychip.weights.layouts import PANELS

_TASK_PRODUCTS = 1 << 18
_MAX_UNROLLED = 11  # taps across


@dataclass(frozen=True)
class Reduction:
    """The arithmetic that reduces one window."""

    start: float
    weight: Callable[[Index, Index], Value | None]  # for a tap's number and a vector of channels
    step: Callable[[Value, Value, Any], Value]  # from the total so far, a pixel and its weight
    finish: Callable[[Index, Index, Value, Value | None], None]  # gets the pixel, channel, total and mask
    members: int = 1  # channels of a group. Each has a weight for every tap, and goes into all of the group's results.

    def spread(self, pixel: Value, member: int) -> Value:
        """One channel of each group, in all of that group's lanes."""
        picks = [lane - lane % self.members + member for lane in range(pixel.type.lanes)]
        return shuffle(pixel, pixel, picks) if self.members > 1 else pixel


def depthwise(site: Convolution, unit: VectorUnit) -> Launch:
    f = Function(unit, site.sizes)
    x, weights, epilogue = f.input("x", site.dtype), f.input("weight", site.dtype, PANELS), Epilogue(f, site)
    members, panel = site.channels // site.groups, PANELS.panel
    taps = site.down.taps * site.across.taps * members

    def weight(tap: Index, channel: Index) -> Value:
        return weights.load((channel // panel * taps + tap) * panel + channel % panel)

    reduction = Reduction(0, weight, lambda total, pixel, factor: fma(pixel, factor, total), epilogue.store, members)
    return Lines(f, site, x, reduction).launch("vector.depthwise")


class Lines:
    """The generator of a depthwise kernel, which works on lines of the result."""

    def __init__(self, f: Function, site: Convolution | Pooling, x: Buffer, reduction: Reduction) -> None:
        self.f, self.site, self.x, self.reduction = f, site, x, reduction
        self.tile = 7 if f.unit.registers >= 32 else 4  # pixels; the usual widths are multiples of 7

    def launch(self, kernel: str) -> Launch:
        f, site, slide = self.f, self.site, self.site.down
        products = (site.sizes["out_width"].value or 32) * site.channels * slide.taps * site.across.taps
        products *= self.reduction.members
        lines = max(min(_TASK_PRODUCTS // products, (site.sizes["out_height"].value or 32) // 4), 1)
        with f.task() as (block, image):
            for line in f.range(block * lines, at_most((block + 1) * lines, f.size("out_height"))):
                self.top = line * slide.stride - slide.padding
                self.taps_down = self._inside(self.top, f.size("height"), slide.dilation, slide.taps)
                self.image = self.x + image * f.size("height") * f.size("width") * site.channels
                self.pixel = (image * f.size("out_height") + line) * f.size("out_width")
                self._line()

        def tasks(sizes: Sizes) -> tuple[Any, Any]:
            return ceil_div(sizes["out_height"], lines), sizes["batch"]

        return f.launch(kernel, f"{lines} lines, {self.tile} pixels", tasks)

    @staticmethod
    def _inside(first: Value, size: Index, dilation: int, taps: int) -> tuple[Value, Value]:
        """The range of taps that fall inside the image, for a window that starts at `first`."""
        low, high = (ceil_div(at_least(edge - first, 0), dilation) for edge in (0, size))
        return low, at_most(high, taps)

    def _line(self) -> None:
        f, slide, tile = self.f, self.site.across, self.tile
        width, count = f.size("width"), f.size("out_width")
        reach = (slide.taps - 1) * slide.dilation
        if slide.taps > _MAX_UNROLLED:
            for column in f.range(0, count):
                self._alone(column)
        elif isinstance(width, int) and isinstance(count, int):
            starts = range(0, count, tile)
            inner = [n for n in starts if n + tile <= count and self._covers(n, width)]
            for start in (n for n in starts if n not in inner):
                left = start * slide.stride - slide.padding
                self._tile(start, min(tile, count - start), range(-left, width - left))
            for column in f.range(inner[0], inner[-1] + 1, tile) if inner else ():
                self._tile(column, tile, None)
        else:
            first = at_most(f.value(ceil_div(slide.padding, slide.stride)), count)
            end = at_most(ceil_div(at_least(f.value(width + slide.padding - reach), 0), slide.stride), count)
            end = first + at_least(end - first, 0) // tile * tile
            for column in f.range(first, end, tile):
                self._tile(column, tile, None)
            for n in f.range(0, count - (end - first)):
                self._alone(where(n < first, n, n + (end - first)))

    def _covers(self, column: int, width: int) -> bool:
        """Whether the tile at `column` needs no padding."""
        slide = self.site.across
        left = column * slide.stride - slide.padding
        return left >= 0 and left + (self.tile - 1) * slide.stride + (slide.taps - 1) * slide.dilation < width

    def _rows(self, column: Index, channel: Index, totals: list[Value]) -> Iterator[tuple[Value, Buffer]]:
        """A loop over the lines of the window that are inside the image: each one's first tap, and its first pixel."""
        site = self.site
        for tap in self.f.range(*self.taps_down, carry=totals):
            pixel = (self.top + tap * site.down.dilation) * self.f.size("width") + column * site.across.stride
            yield tap * site.across.taps, self.image + ((pixel - site.across.padding) * site.channels + channel)

    def _tile(self, column: Index, count: int, inside: range | None) -> None:
        """Compute `count` neighbouring pixels.

        `inside` has the places, counted from the first window's start, that are in the image. `None` for all.
        """
        f, slide, reduction = self.f, self.site.across, self.reduction
        uses = [(n * slide.stride + t * slide.dilation, n, t) for n in range(count) for t in range(slide.taps)]
        for channel, mask in f.vectors(self.site.channels):
            totals = [f.splat(reduction.start)] * count
            for first, row in self._rows(column, channel, totals):
                for member in range(reduction.members):
                    taps = ((first + tap) * reduction.members + member for tap in range(slide.taps))
                    weights, pixels = [reduction.weight(tap, channel) for tap in taps], dict[int, Value]()
                    for place, n, tap in sorted(use for use in uses if inside is None or use[0] in inside):
                        if place not in pixels:
                            pixels[place] = reduction.spread(row.load(place * self.site.channels, mask), member)
                        totals[n] = reduction.step(totals[n], pixels[place], weights[tap])
            for n, total in enumerate(totals):
                reduction.finish(self.pixel + column + n, channel, total, mask)

    def _alone(self, column: Value) -> None:
        f, slide, reduction = self.f, self.site.across, self.reduction
        taps = self._inside(column * slide.stride - slide.padding, f.size("width"), slide.dilation, slide.taps)
        for channel, mask in f.vectors(self.site.channels):
            total = [f.splat(reduction.start)]
            for first, row in self._rows(column, channel, total):
                for tap in f.range(*taps, carry=total):
                    pixel = row.load(tap * (slide.dilation * self.site.channels), mask)
                    for member in range(reduction.members):
                        weight = reduction.weight((first + tap) * reduction.members + member, channel)
                        total[0] = reduction.step(total[0], reduction.spread(pixel, member), weight)
            reduction.finish(self.pixel + column, channel, total[0], mask)
