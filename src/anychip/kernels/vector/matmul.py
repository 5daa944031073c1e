"""A linear layer, whose rows are read where they are."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from anychip.core.sizes import round_up
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Buffer, Matrix
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import copy_rows
from anychip.kernels.dsl.values import Index, Value, at_most
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import (
    EMPTY,
    Candidates,
    Declined,
    Launch,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Linear
from anychip.kernels.vector.epilogue import EPILOGUES
from anychip.kernels.vector.gemm import TILE_ROWS, Gemm, Rows, Tile, Tiling, even_depth, tiled_configs
from anychip.kernels.vector.packed import PACKINGS, decline_rounded, inputs_per_word, operands
from anychip.kernels.vector.panels import PANEL, Slab

_FEATURES = (FLOATS, *EPILOGUES, *PACKINGS, "transposed", "gated", "wide_result")


def _decline(site: Linear, unit: VectorUnit) -> Declined | None:
    if not site.inputs or not site.outputs:
        return EMPTY
    if site.gated and site.outputs % PANEL:
        return Declined(f"a gate needs a multiple of {PANEL} outputs")
    return decline_rounded(site.packing, site.inputs, unit)


def _configs(site: Linear, unit: VectorUnit) -> Candidates:
    """The configurations to tune.

    Quantized layers have none, since a tuner would have to make their operands in this processor's own forms.
    """
    return {} if site.packing or _decline(site, unit) else tiled_configs(partial(_tiled, site, unit))


@register(Linear, "vector", supports=_FEATURES, configs=_configs)
def matmul(site: Linear, unit: VectorUnit) -> Launch | Declined:
    return _decline(site, unit) or _tiled(site, unit, Tiling())


def _tiled(site: Linear, unit: VectorUnit, tiling: Tiling) -> Launch:
    f = Function(unit, site.sizes)
    inputs = site.inputs // (inputs_per_word(unit) if site.packing and site.packing.rounds else 1)
    x, panels = operands(f, site, inputs, paired=inputs % 2 == 0)
    product = Gemm(f, site, tiling, panels)
    return product.launch("vector.matmul", DenseRows(f, x, product, ("rows",)))


class DenseRows(Rows):
    """The rows of a dense matrix. There are as many as the product of the sizes `factors`."""

    def __init__(self, f: Function, x: Buffer, product: Gemm, factors: tuple[str, ...]) -> None:
        self.f, self.x, self.inputs, self.factors = f, x, product.inputs, factors
        self.depth = round_up(even_depth(product.inputs, product.max_depth), product.panels.step)
        # Widening a tile's inputs a vector at a time is much cheaper than one by one in the inner loop.
        self.widened = None if x.dtype == product.panels.operand else f.stack(TILE_ROWS * self.depth)

    def count(self, size: Callable[[str], Any]) -> Any:
        return math.prod(map(size, self.factors))

    def begin(self, number: Value, tallest: int, group: Index) -> tuple[Value, Value]:
        top, height = super().begin(number, tallest, group)
        self.block = Matrix(self.x + top * self.inputs, self.inputs)
        return top, height

    def slabs(self) -> Iterator[Slab]:
        for first in self.f.range(0, self.inputs, self.depth):
            yield Slab(first, at_most(self.inputs - first, self.depth))

    def tile(self, slab: Slab, row: Value, count: Value) -> Tile:
        start = self.block.row(row) + slab.first
        if (widened := self.widened) is None:
            return lambda n, _: start + n * self.inputs
        exact = self.inputs % self.f.lanes == 0
        copy_rows(self.f, start, self.inputs, widened, self.depth, count, slab.depth, exact)
        return lambda n, _: widened + n * self.depth
