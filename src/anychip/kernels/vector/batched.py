"""Products of two computed matrices. A task makes a strip of one, and packs the right side's strip a slab at a time."""

from typing import Any

from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Matrix
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.kahan import carry_before_slab
from anychip.kernels.dsl.tiles import add_outer_product, copy_rows, fill, transpose
from anychip.kernels.dsl.values import Value, at_most
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import (
    Declined,
    Launch,
    Sizes,
    is_long,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Batched
from anychip.kernels.vector.gemm import TILE_ROWS, store_sums, tile_heights

_ROWS = 22 * TILE_ROWS  # in a block
_DEPTH = 128  # of a slab


@register(Batched, "vector", supports=[FLOATS, "transposed"])
def batched(site: Batched, unit: VectorUnit) -> Launch | Declined:
    m, n, k = (site.sizes[name].value or 64 for name in ("rows", "columns", "depth"))
    if min(n, k) < 8 or m * n * k < 4096:
        return Declined("the matrices are too small")
    f = Function(unit, site.sizes)
    operands, out = {name: f.input(name, site.dtype) for name in "xy"}, f.result(site.dtype)
    vectors = min(4 if unit.registers >= 32 else 2, ceil_div(site.sizes["columns"].value or 64, f.lanes))
    width, rows, columns = vectors * f.lanes, f.size("rows"), f.size("columns")
    panel, sums = (Matrix(f.stack(height * width), width) for height in (_DEPTH, _ROWS))
    widened = Matrix(f.stack(TILE_ROWS * _DEPTH), _DEPTH)
    highs = f.stack(_ROWS * width) if is_long(site.sizes["depth"].value, site.dtype) else None

    with f.task() as (strip, number):
        item, top = number // ceil_div(rows, _ROWS), number % ceil_div(rows, _ROWS) * _ROWS
        batch, head, left = item // f.size("heads"), item % f.size("heads"), strip * width
        x, y = (
            Matrix(
                buffer + (f.size(f"{name}_offset") + batch * f.size(f"{name}_batch") + head * f.size(f"{name}_head")),
                f.size(f"{name}_row"),
            )
            for name, buffer in operands.items()
        )
        height, wide = at_most(rows - top, _ROWS), at_most(columns - left, width)
        fill(f, sums.start, height * width, 0)
        for first in f.range(0, f.size("depth"), _DEPTH):
            depth = at_most(f.size("depth") - first, _DEPTH)
            if highs:
                carry_before_slab(f, sums.start, highs, height * width, first, depth, f.size("depth"))
            if site.transposed:
                _pack_transposed(f, Matrix(y.row(left) + first, y.pitch), panel, wide, depth)
            else:
                copy_rows(f, y.row(first) + left, y.pitch, panel.start, width, depth, wide)
            for row in f.range(0, height, TILE_ROWS):
                tile, tall = Matrix(x.row(top + row) + first, x.pitch), at_most(height - row, TILE_ROWS)
                if site.dtype != "f32":
                    copy_rows(f, tile.start, tile.pitch, widened.start, _DEPTH, tall, depth)
                    tile = widened
                for size in tile_heights(rows):
                    with f.when(tall.equals(size)):
                        totals = [f.splat(0)] * (size * vectors)
                        for step in f.range(0, depth, carry=totals):
                            weights = [panel.row(step).load(n * f.lanes) for n in range(vectors)]
                            add_outer_product(totals, (tile.row(n)[step] for n in range(size)), weights)
                        store_sums(sums.row(row), totals, add=True)
        copy_rows(f, sums.start, width, out + ((item * rows + top) * columns + left), columns, height, wide)

    def tasks(sizes: Sizes) -> tuple[Any, Any]:
        return ceil_div(sizes["columns"], width), sizes["batch"] * sizes["heads"] * ceil_div(sizes["rows"], _ROWS)

    return f.launch("vector.batched", f"{TILE_ROWS}x{width} tiles", tasks)


def _pack_transposed(f: Function, source: Matrix, panel: Matrix, columns: Value, depth: Value) -> None:
    """Pack a transposed panel. What lies past the edges is left as it was. It only reaches sums that are dropped."""
    assert isinstance(panel.pitch, int)
    staged = f.stack(f.lanes * _DEPTH)
    for column in f.range(0, columns, f.lanes):
        copy_rows(f, source.row(column), source.pitch, staged, _DEPTH, at_most(columns - column, f.lanes), depth)
        for step in f.range(0, depth, f.lanes):
            transpose(f, staged + step, _DEPTH, panel.row(step) + column, panel.pitch)
