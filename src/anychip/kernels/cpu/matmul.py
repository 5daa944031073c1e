"""A linear layer, on weights stored in panels.

A task makes one block of the result, a strip of columns at a time. It takes the strip's weights in slabs small enough
to stay in cache while every tile of rows passes over them. A tile's sums are in registers; between slabs they wait on
the stack, where bias, activation and residual find them at the end.
"""

from anychip.kernels.cpu.buffers import Buffer
from anychip.kernels.cpu.elementary import ACTIVATIONS
from anychip.kernels.cpu.function import Function
from anychip.kernels.cpu.tiles import add_outer_product, copy_rows, fill, round_up
from anychip.kernels.cpu.values import Index, Value, at_most
from anychip.kernels.launch import Launch, ceil_div
from anychip.kernels.sites import Linear
from anychip.targets.target import VectorUnit
from anychip.weights.layouts import PANELS

PANEL = PANELS.panel
TILE_ROWS = 6
BLOCK_COLUMNS = 64
SLAB_DEPTH = 256


def matmul(site: Linear, unit: VectorUnit) -> Launch:
    # Tall blocks read the weights less often, but a narrow layer needs short ones to have work for many threads.
    block_rows = TILE_ROWS * (16 if site.outputs > 1024 else 8)
    f = Function(unit, site.sizes)
    x, weight = f.input("x", site.dtype), f.input("weight", site.dtype, PANELS)
    bias = f.input("bias", site.dtype) if site.bias else None
    residual = f.input("residual", site.dtype) if site.residual else None
    out = f.result(site.dtype)
    strip = _Strip(f, site, unit, weight, block_rows)

    with f.task() as (column_block, row_block):
        rows = f.size("rows")
        share = ceil_div(ceil_div(rows, TILE_ROWS), ceil_div(rows, block_rows)) * TILE_ROWS  # blocks of even height
        top, start = row_block * share, column_block * BLOCK_COLUMNS
        height = at_most(rows - top, share)
        for left in f.range(start, at_most(start + BLOCK_COLUMNS, site.outputs), strip.width):
            strip.multiply(x + top * site.inputs, left, height)
            # An activation is one long chain of dependent steps: wide vectors run several chains side by side.
            lanes = strip.width if site.outputs % strip.width == 0 else f.lanes
            width = at_most(site.outputs - left, strip.width)
            for row in f.range(0, height):
                corner = (top + row) * site.outputs + left
                for column, mask in f.vectors(width, lanes, exact=site.outputs % lanes == 0):
                    value = strip.sums.by(lanes).load(row * strip.width + column)
                    if bias:
                        value += bias.by(lanes).load(left + column, mask)
                    if site.activation:
                        value = ACTIVATIONS[site.activation](value)
                    if residual:
                        value += residual.by(lanes).load(corner + column, mask)
                    out.store(corner + column, value, mask)

    return f.launch(
        "vector.matmul",
        f"{TILE_ROWS}x{strip.width} tiles, {block_rows}x{BLOCK_COLUMNS}x{strip.depth} blocks",
        lambda sizes: (ceil_div(site.outputs, BLOCK_COLUMNS), ceil_div(sizes["rows"], block_rows)),
    )


class _Strip:
    """The plain product for as many outputs as one tile is wide."""

    def __init__(self, f: Function, site: Linear, unit: VectorUnit, weight: Buffer, block_rows: int) -> None:
        self.f, self.site, self.weight = f, site, weight
        vectors = 4 if unit.registers >= 32 else 2  # the sums, a row of weights and one input must fit in registers
        self.width = min(round_up(vectors * unit.lanes, PANEL), BLOCK_COLUMNS)
        while self.width // 2 >= round_up(site.outputs, PANEL):
            self.width //= 2
        self.depth = round_up(ceil_div(site.inputs, ceil_div(site.inputs, SLAB_DEPTH)), unit.lanes)
        self.sums = f.stack(block_rows * self.width)
        # Widening a tile's inputs a vector at a time is much cheaper than one by one in the inner loop.
        self.widened = None if site.dtype == "f32" else f.stack(TILE_ROWS * self.depth)

    def multiply(self, x: Buffer, left: Value, height: Value) -> None:
        """Fill `sums` for `height` rows of `x` and the outputs from `left` on."""
        f, inputs, known = self.f, self.site.inputs, self.site.sizes["rows"].value
        tail = height % TILE_ROWS
        fill(f, self.sums, height * self.width, 0)
        for first in f.range(0, inputs, self.depth):
            if known is None or known >= TILE_ROWS:
                for top in f.range(0, height - tail, TILE_ROWS):
                    self._tile(x, left, first, top, TILE_ROWS)
            for rows in range(1, TILE_ROWS):
                if known is None or known % TILE_ROWS == rows:
                    with f.when(tail.equals(rows)):
                        self._tile(x, left, first, height - tail, rows)

    def _tile(self, x: Buffer, left: Value, first: Value, top: Value, rows: int) -> None:
        """Add the slab that starts at input `first` to the sums of `rows` rows."""
        f, inputs = self.f, self.site.inputs
        depth = at_most(inputs - first, self.depth)
        x, pitch = x + (top * inputs + first), inputs
        if self.widened:
            copy_rows(f, x, pitch, self.widened, self.depth, rows, depth, exact=inputs % f.lanes == 0)
            x, pitch = self.widened, self.depth
        panels = [self._panel(left, number) + first * PANEL for number in range(self.width // PANEL)]
        # The tiles take turns to fetch a panel of the next slab, so that memory is busy while they multiply.
        ahead = self._panel(left, top // TILE_ROWS % len(panels)) + at_most(first + depth, inputs - depth) * PANEL

        columns = range(0, self.width, f.lanes)
        totals = [f.splat(0)] * (rows * len(columns))
        for step in f.range(0, depth, carry=totals):
            if rows == TILE_ROWS:
                ahead.prefetch(step * PANEL)
            weights = [panels[column // PANEL].load(step * PANEL + column % PANEL) for column in columns]
            add_outer_product(totals, (x[step + row * pitch] for row in range(rows)), weights)
        sums = self.sums + top * self.width
        for cell, total in enumerate(totals):
            sums.store(cell * f.lanes, sums.load(cell * f.lanes) + total)

    def _panel(self, left: Value, number: Index) -> Buffer:
        """A strip that overhangs the weights repeats the last panel, and those sums are dropped."""
        last = (self.site.outputs - 1) // PANEL
        return self.weight + at_most(left // PANEL + number, last) * (self.site.inputs * PANEL)
