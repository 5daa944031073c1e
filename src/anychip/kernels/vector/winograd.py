"""A 3x3 convolution by Winograd's F(4x4, 3x3): 36 products make a patch of 16 pixels, where the direct way takes 144.

A task takes a block of patches and a strip of outputs. For each slab of channels it transforms the patches, and
multiplies them by the weights, a line of six points at a time. Weights are transformed on the way, since
they would take four times the memory, and its bandwidth, if they were kept.

A patch's pixels share their rounding error, and any NaN or overflow. So one that is far smaller than the sums that it
came from is computed again, from its own window alone.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Buffer, Matrix
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import add_outer_product, fill
from anychip.kernels.dsl.values import Value, at_most, fma, where
from anychip.kernels.launch import Launch
from anychip.kernels.sites import Convolution
from anychip.kernels.vector.epilogue import Epilogue
from anychip.kernels.vector.panels import PANEL
from anychip.weights.layouts import PANELS

_A, _B = 0.625, 1.5  # with their negatives, 0 and infinity, the points; they round less than the usual 1 and 2
_PATCHES = 24  # in a block
_TILE = 4  # patches
_DEPTH = 32  # channels in a slab
_POINTS = 36
_MIN_NORMAL = 2.0**-126
_MAX_CHANNELS = 4096  # which are added up in one chain
_CONTRAST = 2.0**18  # of the squares of a patch's sums to those of a pixel. The usual one is about 2**10.


def suits_winograd(site: Convolution) -> bool:
    """Whether Winograd's method pays.

    bf16 has dot products that do as well, and narrow or tiny images do not repay the transforms.
    """
    plain = all((slide.taps, slide.stride, slide.dilation) == (3, 1, 1) for slide in (site.down, site.across))
    wide = site.channels % PANEL == site.outputs % PANEL == 0 and min(site.channels, site.outputs) >= 32
    large = all((site.sizes[name].value or 7) >= 7 for name in ("out_height", "out_width"))
    return plain and wide and large and site.channels <= _MAX_CHANNELS and site.groups == 1 and site.dtype != "bf16"


def _of_pixels(d: Sequence[Value]) -> list[Value]:
    points = []
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        points += [fma(odd, point, even), fma(odd, -point, even)]
    ends = [fma(d[n], (_A * _B) ** 2, fma(d[n + 2], -(_A**2 + _B**2), d[n + 4])) for n in (0, 1)]
    return [ends[0], *points, ends[1]]


def _of_weights(g: Sequence[Value]) -> list[Value]:
    """The weight transform, without the constant factors, which `_of_sums` applies once for all channels."""
    points = []
    for point in (_A, _B):
        even = fma(g[2], point**2, g[0])
        points += [fma(g[1], point, even), fma(g[1], -point, even)]
    return [g[0], *points, g[2]]


def _of_sums(m: Sequence[Value]) -> list[Value]:
    a, b = 1 / (2 * _A**2 * (_A**2 - _B**2)), 1 / (2 * _B**2 * (_B**2 - _A**2))
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    pixels = [fma(x, a * _A**power, y * (b * _B**power)) for power, (x, y) in enumerate((even, odd) * 2)]
    return [fma(m[0], 1 / (_A * _B) ** 2, pixels[0]), pixels[1], pixels[2], pixels[3] + m[5]]


def _both_ways(
    transform: Callable[[Sequence[Value]], list[Value]],
    size: int,
    load: Callable[[int, int], Value],
    store: Callable[[int, int, Value], None],
) -> None:
    """Transform the columns of a square, and then its lines."""
    columns = [transform([load(line, column) for line in range(size)]) for column in range(size)]
    for line, values in enumerate(zip(*columns, strict=True)):
        for column, value in enumerate(transform(values)):
            store(line, column, value)


def _count(size: Any) -> Any:
    return size("batch") * ceil_div(size("out_height"), 4) * ceil_div(size("out_width"), 4)


def winograd(site: Convolution, unit: VectorUnit) -> Launch:
    f = Function(unit, site.sizes)
    block, total = _Block(f, site), _count(f.size)
    with f.task() as (strip, number):
        blocks, tiles = ceil_div(total, _PATCHES), ceil_div(total, _TILE)
        top, end = (n * tiles // blocks * _TILE for n in (number, number + 1))
        block.convolve(top, at_most(end, total) - top, strip * block.width)
    return f.launch(
        "vector.winograd",
        f"F(4x4, 3x3), {_PATCHES} patches x {block.width} outputs",
        lambda sizes: (ceil_div(site.outputs, block.width), ceil_div(_count(sizes.__getitem__), _PATCHES)),
    )


class _Block:
    def __init__(self, f: Function, site: Convolution) -> None:
        self.f, self.site = f, site
        self.x, self.weight = f.input("x", site.dtype), f.input("weight", site.dtype, PANELS)
        self.epilogue = Epilogue(f, site)
        widths = (64, 48, 32, 16) if f.lanes >= 8 else (32, 16)
        self.width = next(width for width in widths if site.outputs % width == 0)
        self.in_registers = f.unit.registers >= 32  # a tile's sums at six points, beside the weights' transform
        # A row for each point. One more cache line in each keeps the rows from competing for one set of the cache.
        self.pixels, self.sums = (
            Matrix(f.stack(_POINTS * (size + 16)), size + 16) for size in (_PATCHES * _DEPTH, _PATCHES * self.width)
        )

    def convolve(self, top: Value, height: Value, left: Value) -> None:
        f, padded = self.f, ceil_div(height, _TILE) * _TILE
        for point in f.range(0, _POINTS):
            fill(f, self.sums.row(point), padded * self.width, 0)
            fill(f, self.pixels.row(point) + height * _DEPTH, (padded - height) * _DEPTH, 0)
        for first in f.range(0, self.site.channels, _DEPTH):
            depth = at_most(self.site.channels - first, _DEPTH)
            for row in f.range(0, height):
                self._transform_patch(top + row, row, first, depth)
            for column in f.range(0, self.width, f.lanes if self.in_registers else PANEL):
                (self._multiply if self.in_registers else self._multiply_staged)(left, column, first, depth, padded)
        for row in f.range(0, height):
            self._finish(top + row, row, left)

    def _place(self, patch: Value) -> tuple[Value, Value, Value]:
        """A patch's image, and its first line and column in the result."""
        down, across = (ceil_div(self.f.size(name), 4) for name in ("out_height", "out_width"))
        return patch // across // down, patch // across % down * 4, patch % across * 4

    def _transform_patch(self, patch: Value, row: Value, first: Value, depth: Value) -> None:
        f, site = self.f, self.site
        image, top, left = self._place(patch)
        top, left, height, width = (
            top - site.down.padding,
            left - site.across.padding,
            f.size("height"),
            f.size("width"),
        )
        corner = self.x + (((image * height + top) * width + left) * site.channels + first)
        lines, columns = (
            [(start + n > -1) & (start + n < size) for n in range(6)] for start, size in ((top, height), (left, width))
        )
        inside = lines[0] & lines[5] & columns[0] & columns[5]

        def transform(masked: bool, channel: Value) -> None:
            def load(line: int, column: int) -> Value:
                mask = f.every_lane(lines[line] & columns[column]) if masked else None
                return corner.load((line * width + column) * site.channels + channel, mask)

            target = row * _DEPTH + channel
            _both_ways(_of_pixels, 6, load, lambda i, j, value: self.pixels.row(6 * i + j).store(target, value))

        for masked, condition in ((False, inside), (True, ~inside)):
            with f.when(condition):
                for channel in f.range(0, depth, f.lanes):
                    transform(masked, channel)

    def _weights(self, output: Value, first: Value) -> Buffer:
        return self.weight + ((output // PANEL * (9 * self.site.channels) + first) * PANEL + output % PANEL)

    def _ahead(self, left: Value, column: Value, step: int, first: Value, depth: Value) -> Buffer:
        wraps = (column + step).equals(self.width)
        return self._weights(left + where(wraps, 0, column + step), first + where(wraps, depth, 0))

    def _lines(self, ahead: Buffer) -> Iterator[tuple[Value, Callable[[Buffer, Value], list[Value]]]]:
        """A loop over the six lines of points. Each comes with a function that makes its weights for one channel."""
        f, tap = self.f, self.site.channels * PANEL

        def outer(end: Value, weights: Buffer, place: Value) -> list[Value]:
            return _of_weights([weights.load((end * 6 + across) * tap + place) for across in range(3)])

        def inner(number: Value, weights: Buffer, place: Value) -> list[Value]:
            for turn in (number * 2 - 2, number * 2 - 1):  # the next weights come from memory meanwhile
                ahead.prefetch(turn * tap + place)
            size = where(number < 3, f.splat(_A), _B)
            point = where((number % 2).equals(1), size, -size)
            g = [[weights.load((3 * down + across) * tap + place) for down in range(3)] for across in range(3)]
            return _of_weights([fma(fma(low, point, middle), point, high) for high, middle, low in g])

        for end in f.range(0, 2):
            yield end * 5, partial(outer, end)
        for number in f.range(1, 5):
            yield number, partial(inner, number)

    def _multiply(self, left: Value, column: Value, first: Value, depth: Value, height: Value) -> None:
        f, weights = self.f, self._weights(left + column, first)
        ahead, cells = self._ahead(left, column, f.lanes, first, depth), list(product(range(6), range(_TILE)))
        for row in f.range(0, height, _TILE):
            for line, transformed in self._lines(ahead):
                pixels = [self.pixels.row(line * 6 + point) + row * _DEPTH for point in range(6)]
                sums = [self.sums.row(line * 6 + point) + (row * self.width + column) for point in range(6)]
                totals = [sums[point].load(n * self.width) for point, n in cells]
                for step in f.range(0, depth, carry=totals):
                    factors = transformed(weights, step * PANEL)
                    totals[:] = (
                        fma(pixels[point][n * _DEPTH + step], factors[point], total)
                        for (point, n), total in zip(cells, totals, strict=True)
                    )
                for (point, n), total in zip(cells, totals, strict=True):
                    sums[point].store(n * self.width, total)

    def _multiply_staged(self, left: Value, column: Value, first: Value, depth: Value, height: Value) -> None:
        """With few registers, a line of weights is transformed onto the stack, and multiplied point by point."""
        f, weights = self.f, self._weights(left + column, first)
        staged = Matrix(f.stack(6 * _DEPTH * PANEL), _DEPTH * PANEL)
        parts, ahead = range(0, PANEL, f.lanes), self._ahead(left, column, PANEL, first, depth)
        for line, transformed in self._lines(ahead):
            for place in f.range(0, depth * PANEL, f.lanes):
                for point, factor in enumerate(transformed(weights, place)):
                    staged.row(point).store(place, factor)
            for number in f.range(0, 6):
                for row in f.range(0, height, _TILE):
                    pixels = self.pixels.row(line * 6 + number) + row * _DEPTH
                    sums = self.sums.row(line * 6 + number) + (row * self.width + column)
                    places = [n * self.width + part for n in range(_TILE) for part in parts]
                    totals = [sums.load(offset) for offset in places]
                    for step in f.range(0, depth, carry=totals):
                        factors = [staged.row(number).load(step * PANEL + part) for part in parts]
                        add_outer_product(totals, (pixels[n * _DEPTH + step] for n in range(_TILE)), factors)
                    for offset, total in zip(places, totals, strict=True):
                        sums.store(offset, total)

    def _finish(self, patch: Value, row: Value, left: Value) -> None:
        f, (image, top, first) = self.f, self._place(patch)
        height, width = f.size("out_height"), f.size("out_width")
        pixels = f.stack(16 * self.width)

        squares = [f.splat(0)] * 3  # several chains, to hide their latency

        def transform(column: Value) -> None:
            def load(i: int, j: int) -> Value:
                value = self.sums.row(6 * i + j).load(row * self.width + column)
                squares[i % 3] = fma(value, value, squares[i % 3])
                return value

            _both_ways(_of_sums, 6, load, lambda i, j, value: pixels.store((4 * i + j) * self.width + column, value))

        for column in f.range(0, self.width, f.lanes, squares):
            transform(column)
        minimum = (squares[0] + squares[1] + squares[2]).sum() * (1 / _CONTRAST)
        for i in f.range(0, at_most(height - top, 4)):
            for j in f.range(0, at_most(width - first, 4)):
                pixel = pixels.by(self.width) + (4 * i + j) * self.width
                total = pixel.load()
                with f.when(~((total * total).sum() - minimum > -_MIN_NORMAL)):  # also if either is a NaN
                    pixel.store(0, self._directly(image, top + i, first + j, left))
                self.epilogue.store((image * height + top + i) * width + first + j, left, pixel.load())

    def _directly(self, image: Value, line: Value, column: Value, left: Value) -> Value:
        """One pixel's sums for a strip of outputs."""
        f, site, height, width = self.f, self.site, self.f.size("height"), self.f.size("width")
        top, first, strip = line - site.down.padding, column - site.across.padding, f.stack(self.width)
        for panel in f.range(0, self.width, PANEL):
            totals = [f.splat(0, PANEL)]
            for tap in f.range(0, 9, carry=totals):
                down, across, sums = top + tap // 3, first + tap % 3, [f.splat(0, PANEL)]
                inside = (down > -1) & (down < height) & (across > -1) & (across < width)
                x = self.x + ((image * height + down) * width + across) * site.channels
                weights = self._weights(left + panel, tap * site.channels).by(PANEL)
                for channel in f.range(0, where(inside, f.value(site.channels), 0), carry=sums):
                    sums[0] = fma(x[channel], weights.load(channel * PANEL), sums[0])
                totals[0] += sums[0]
            strip.store(panel, totals[0])
        return strip.by(self.width).load()
