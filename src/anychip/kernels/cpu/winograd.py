"""A 3x3 convolution by Winograd's F(4x4, 3x3): 36 products make a patch of 16 pixels, where the direct way takes 144.

A task takes a block of patches and a strip of outputs. For each slab of channels it transforms the patches and the
weights, and multiplies them at each of the 36 points. Weights are transformed as they are needed, since they would
take four times the memory if they were kept.
"""

from collections.abc import Callable, Sequence
from typing import Any

from anychip.kernels.cpu.buffers import Buffer, Matrix
from anychip.kernels.cpu.epilogue import Epilogue
from anychip.kernels.cpu.function import Function
from anychip.kernels.cpu.product import PANEL, TILE_ROWS, store_sums, tile_heights
from anychip.kernels.cpu.tiles import add_outer_product, fill
from anychip.kernels.cpu.values import Value, at_most, fma
from anychip.kernels.launch import Launch, ceil_div
from anychip.kernels.sites import Convolution
from anychip.targets.target import VectorUnit
from anychip.weights.layouts import PANELS

_A, _B = 0.625, 1.5  # with their negatives, 0 and infinity, the points; they round less than the usual 1 and 2
_PATCHES = 24  # in a block
_DEPTH = 32  # channels in a slab
_POINTS = 36


def suits_winograd(site: Convolution) -> bool:
    """bf16 has dot products that do as well, and narrow or tiny images do not repay the transforms."""
    plain = all((slide.taps, slide.stride, slide.dilation) == (3, 1, 1) for slide in (site.down, site.across))
    wide = site.channels % PANEL == site.outputs % PANEL == 0 and min(site.channels, site.outputs) >= 32
    large = all((site.sizes[name].value or 7) >= 7 for name in ("out_height", "out_width"))
    return plain and wide and large and site.groups == 1 and site.dtype != "bf16"


def _of_pixels(d: Sequence[Value]) -> list[Value]:
    points = []
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        points += [fma(odd, point, even), fma(odd, -point, even)]
    ends = [fma(d[n], (_A * _B) ** 2, fma(d[n + 2], -(_A**2 + _B**2), d[n + 4])) for n in (0, 1)]
    return [ends[0], *points, ends[1]]


def _of_weights(g: Sequence[Value]) -> list[Value]:
    """Without the constant factors, which `_of_sums` applies once for all channels."""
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
        blocks = ceil_div(total, _PATCHES)
        top = number * total // blocks
        block.convolve(top, (number + 1) * total // blocks - top, strip * block.width)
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
        widths = (64, 48, 32, 16) if f.lanes == 16 else (32, 16)
        self.width = next(width for width in widths if site.outputs % width == 0)
        self.tile_width = min(self.width, f.lanes * (4 if f.unit.registers >= 32 else 2))
        # A row for each point. One more cache line in each keeps the rows from competing for one set of the cache.
        self.pixels, self.weights, self.sums = (
            Matrix(f.stack(_POINTS * (size + 16)), size + 16)
            for size in (_PATCHES * _DEPTH, _DEPTH * self.width, _PATCHES * self.width)
        )

    def convolve(self, top: Value, height: Value, left: Value) -> None:
        f = self.f
        for point in f.range(0, _POINTS):
            fill(f, self.sums.row(point), height * self.width, 0)
        for first in f.range(0, self.site.channels, _DEPTH):
            depth = at_most(self.site.channels - first, _DEPTH)
            for row in f.range(0, height):
                self._transform_patch(top + row, row, first, depth)
            self._transform_weights(left, first, depth)
            for point in f.range(0, _POINTS):
                self._multiply(point, height, depth)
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

    def _transform_weights(self, left: Value, first: Value, depth: Value) -> None:
        f, channels = self.f, self.site.channels

        def transform(source: Buffer, target: Value) -> None:
            def store(line: int, column: int, value: Value) -> None:
                self.weights.row(6 * line + column).store(target, value)

            _both_ways(_of_weights, 3, lambda i, j: source.load((3 * i + j) * channels * PANEL), store)

        for column in f.range(0, self.width, f.lanes):
            output = left + column
            panel = self.weight + (output // PANEL * (9 * channels * PANEL) + output % PANEL)
            for channel in f.range(0, depth):
                transform(panel + (first + channel) * PANEL, column * _DEPTH + channel * f.lanes)

    def _multiply(self, point: Value, height: Value, depth: Value) -> None:
        f, offsets = self.f, range(0, self.tile_width, self.f.lanes)
        for column in f.range(0, self.width, self.tile_width):
            weights = self.weights.row(point) + column * _DEPTH
            for row in f.range(0, height, TILE_ROWS):
                pixels, tall = self.pixels.row(point) + row * _DEPTH, at_most(height - row, TILE_ROWS)
                for size in tile_heights(height):
                    with f.when(tall.equals(size)):
                        totals = [f.splat(0)] * (size * len(offsets))
                        for step in f.range(0, depth, carry=totals):
                            vectors = [weights.load(offset * _DEPTH + step * f.lanes) for offset in offsets]
                            add_outer_product(totals, (pixels[n * _DEPTH + step] for n in range(size)), vectors)
                        for n in range(size):
                            sums = self.sums.row(point) + ((row + n) * self.width + column)
                            store_sums(sums, totals[n * len(offsets) :][: len(offsets)], add=True)

    def _finish(self, patch: Value, row: Value, left: Value) -> None:
        f, (image, top, first) = self.f, self._place(patch)
        height, width = f.size("out_height"), f.size("out_width")
        pixels = f.stack(16 * self.width)

        def transform(column: Value) -> None:
            def store(i: int, j: int, value: Value) -> None:
                pixels.store((4 * i + j) * self.width + column, value)

            _both_ways(_of_sums, 6, lambda i, j: self.sums.row(6 * i + j).load(row * self.width + column), store)

        for column in f.range(0, self.width, f.lanes):
            transform(column)
        for i in f.range(0, at_most(height - top, 4)):
            for j in f.range(0, at_most(width - first, 4)):
                total = pixels.by(self.width).load((4 * i + j) * self.width)
                self.epilogue.store((image * height + top + i) * width + first + j, left, total)
