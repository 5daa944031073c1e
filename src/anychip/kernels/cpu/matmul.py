"""A linear layer, on weights stored in panels.

A workgroup makes one block of the result. It takes the weights a slab at a time, small enough to stay in cache while
every tile of rows passes over it. A tile's sums are in registers, and wait on the stack between slabs.
"""

from dataclasses import dataclass

from anychip.kernels.cpu.buffers import Buffer
from anychip.kernels.cpu.elementary import ACTIVATIONS
from anychip.kernels.cpu.function import Function
from anychip.kernels.cpu.tiles import add_outer_product, round_up
from anychip.kernels.cpu.values import Index, Value, at_most
from anychip.kernels.launch import Launch, ceil_div
from anychip.kernels.sites import Linear
from anychip.targets.target import VectorUnit
from anychip.weights.layouts import PANELS

PANEL = PANELS.panel
TILE_ROWS = 6
BLOCK_ROWS = 96
BLOCK_COLUMNS = 64
SLAB_DEPTH = 128
PREFETCH = True


@dataclass(frozen=True)
class _Plan:
    tile_columns: int  # whole panels
    depth: int  # inputs in one slab

    @staticmethod
    def of(site: Linear, unit: VectorUnit) -> "_Plan":
        vectors = 4 if unit.registers >= 32 else 2  # the sums, a row of weights and one input must fit in registers
        columns = round_up(min(vectors * unit.lanes, site.outputs), PANEL)
        slabs = ceil_div(site.inputs, SLAB_DEPTH)
        return _Plan(columns, round_up(ceil_div(site.inputs, slabs), unit.lanes))


def matmul(site: Linear, unit: VectorUnit) -> Launch:
    plan = _Plan.of(site, unit)
    f = Function(unit, site.sizes)
    x, weight = f.input("x", site.dtype), f.input("weight", site.dtype, PANELS)
    bias = f.input("bias", site.dtype) if site.bias else None
    residual = f.input("residual", site.dtype) if site.residual else None
    out = f.result(site.dtype)
    sums = f.stack(BLOCK_ROWS * plan.tile_columns)

    with f.task() as (column_block, row_block):
        rows = f.size("rows")
        share = ceil_div(ceil_div(rows, TILE_ROWS), ceil_div(rows, BLOCK_ROWS)) * TILE_ROWS  # blocks of even height
        top = row_block * share
        height = at_most(rows - top, share)
        left = column_block * BLOCK_COLUMNS
        for strip in f.range(left, at_most(left + BLOCK_COLUMNS, site.outputs), plan.tile_columns):
            _multiply(f, site, plan, x + top * site.inputs, weight, strip, height, sums)
            width = at_most(site.outputs - strip, plan.tile_columns)
            for row in f.range(0, height):
                start = (top + row) * site.outputs + strip
                for column, mask in f.vectors(width, exact=site.outputs % f.lanes == 0):
                    value = sums.load(row * plan.tile_columns + column)
                    if bias:
                        value += bias.load(strip + column, mask)
                    if site.activation:
                        value = ACTIVATIONS[site.activation](value)
                    if residual:
                        value += residual.load(start + column, mask)
                    out.store(start + column, value, mask)

    return f.launch(
        "vector.matmul",
        f"{TILE_ROWS}x{plan.tile_columns} tiles, {BLOCK_ROWS}x{BLOCK_COLUMNS}x{plan.depth} blocks",
        lambda sizes: (ceil_div(site.outputs, BLOCK_COLUMNS), ceil_div(sizes["rows"], BLOCK_ROWS)),
    )


def _multiply(
    f: Function, site: Linear, plan: _Plan, x: Buffer, weight: Buffer, strip: Value, height: Value, sums: Buffer
) -> None:
    """Fill `sums` with the product of `height` rows of `x` and the strip of weights that starts at output `strip`."""
    columns = range(0, plan.tile_columns, f.lanes)
    panel_size, last_panel = site.inputs * PANEL, (site.outputs - 1) // PANEL
    panel_count = plan.tile_columns // PANEL
    widened = None if site.dtype == "f32" else f.stack(TILE_ROWS * plan.depth)

    def panel(number: Index) -> Value:
        """A strip that overhangs the weights repeats the last panel, and those sums are dropped."""
        return at_most(strip // PANEL + number, last_panel) * panel_size

    def tile(top: Index, rows: int, first: Value, depth: Value) -> None:
        inputs, pitch = x + (top * site.inputs + first), site.inputs
        if widened:
            for row in f.range(0, rows):
                for column, mask in f.vectors(depth, exact=site.inputs % f.lanes == 0):
                    widened.store(row * plan.depth + column, inputs.load(row * pitch + column, mask))
            inputs, pitch = widened, plan.depth
        slab = weight + first * PANEL
        panels = [slab + panel(number) for number in range(panel_count)]
        ahead = weight + (
            panel(f.value(top) // TILE_ROWS % panel_count) + at_most(first + plan.depth, site.inputs - depth) * PANEL
        )
        cells = [
            sums + (top * plan.tile_columns) + (row * plan.tile_columns + column)
            for row in range(rows)
            for column in columns
        ]
        totals = [f.splat(0) for _ in cells]
        for step in f.range(0, depth, carry=totals):
            if PREFETCH:
                ahead.prefetch(step * PANEL)
            weights = [panels[column // PANEL].load(step * PANEL + column % PANEL) for column in columns]
            add_outer_product(totals, (inputs[step + row * pitch] for row in range(rows)), weights)
        for cell, total in zip(cells, totals, strict=True):
            cell.store(0, total + cell.load())

    for start in f.range(0, height * plan.tile_columns, f.lanes):
        sums.store(start, f.splat(0))
    known = f.size("rows")
    tails = range(1, TILE_ROWS) if isinstance(known, Value) else {known % TILE_ROWS} - {0}
    tail = height % TILE_ROWS
    for first in f.range(0, site.inputs, plan.depth):
        depth = at_most(site.inputs - first, plan.depth)
        for top in f.range(0, height - tail, TILE_ROWS):
            tile(top, TILE_ROWS, first, depth)
        for rows in tails:
            with f.when(tail.equals(rows)):
                tile(height - tail, rows, first, depth)
