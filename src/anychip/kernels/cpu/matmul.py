"""A linear layer, whose rows are read where they are."""

from collections.abc import Iterator

from anychip.kernels.cpu.buffers import Buffer, Matrix
from anychip.kernels.cpu.function import Function
from anychip.kernels.cpu.product import TILE_ROWS, Product, Slab, even_depth
from anychip.kernels.cpu.tiles import copy_rows
from anychip.kernels.cpu.values import Index, Value, at_most
from anychip.kernels.launch import Launch
from anychip.kernels.sites import Linear
from anychip.targets.target import VectorUnit


def matmul(site: Linear, unit: VectorUnit) -> Launch:
    f = Function(unit, site.sizes)
    x = f.input("x", site.dtype)
    product = Product(f, site, site.inputs, paired=site.inputs % 2 == 0)
    rows = DenseRows(f, x, product)
    return product.launch("vector.matmul", rows, lambda size: size("rows"), rows.depth >= site.inputs)


class DenseRows:
    def __init__(self, f: Function, x: Buffer, product: Product) -> None:
        self.f, self.x, self.inputs = f, x, product.inputs
        self.depth = even_depth(product.inputs, product.deepest)
        # Widening a tile's inputs a vector at a time is much cheaper than one by one in the inner loop.
        self.widened = None if x.dtype == "f32" or product.dots else f.stack(TILE_ROWS * self.depth)

    def begin(self, top: Value, height: Value, group: Index) -> None:
        self.block = Matrix(self.x + top * self.inputs, self.inputs)

    def slabs(self) -> Iterator[Slab]:
        for first in self.f.range(0, self.inputs, self.depth):
            yield Slab(first, at_most(self.inputs - first, self.depth))

    def tile(self, slab: Slab, row: Value, count: Value) -> Matrix:
        start = self.block.row(row) + slab.first
        if self.widened is None:
            return Matrix(start, self.inputs)
        exact = self.inputs % self.f.lanes == 0
        copy_rows(self.f, start, self.inputs, self.widened, self.depth, count, slab.depth, exact)
        return Matrix(self.widened, self.depth)
