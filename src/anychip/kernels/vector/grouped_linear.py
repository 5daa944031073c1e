"""The products of a mixture of experts. A counting sort makes blocks of one expert's pairs, for the usual GEMM."""

from collections.abc import Callable
from typing import Any

from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import copy_rows
from anychip.kernels.dsl.values import Index, Value, at_least, at_most
from anychip.kernels.features import FLOATS, PACKINGS
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.registry import register
from anychip.kernels.sites import ExpertSort, GroupedLinear
from anychip.kernels.vector.epilogue import Epilogue
from anychip.kernels.vector.gemm import TILE_ROWS, Gemm, Tile, Tiling
from anychip.kernels.vector.matmul import DenseRows
from anychip.kernels.vector.packed import operands
from anychip.kernels.vector.panels import Slab

_HEIGHT = 16 * TILE_ROWS  # the most pairs in a block
_RECORD = 3  # of a block: its expert, its first place in the order, and its height, which may be zero


def _blocks(site: ExpertSort | GroupedLinear, rows: Any) -> Any:
    """The most that there can be."""
    pairs = rows * site.slots
    spare = site.experts + pairs // _HEIGHT
    return at_most(pairs, spare) if isinstance(pairs, Value) else pairs - (pairs > spare) * (pairs - spare)


@register(ExpertSort, "vector", supports=["dtype=i32"])
def expert_sort(site: ExpertSort, unit: VectorUnit) -> Launch:
    f = Function(unit, site.sizes)
    chosen, order, records = f.input("chosen", "i32"), f.result("i32"), f.scratch("index")
    places, pairs = f.stack(site.experts, "index"), f.size("rows") * site.slots

    def take_place(pair: Value) -> Value:
        expert = at_most(at_least(chosen[pair], 0), site.experts - 1).cast("index_cast", "index")
        places.store(expert, (place := places[expert]) + 1)
        return place

    with f.task():
        for expert in f.range(0, site.experts):
            places.store(expert, f.value(0))
        for pair in f.range(0, pairs):
            take_place(pair)
        for block in f.range(0, _blocks(site, f.size("rows"))):
            for column in range(_RECORD):
                records.store(block * _RECORD + column, f.value(0))
        start, blocks = [f.value(0)], [f.value(0)]
        for expert in f.range(0, site.experts, carry=(both := start + blocks)):
            first, end, blocks = both[0], both[0] + places[expert], both[1:]
            places.store(expert, first)
            for top in f.range(first, end, _HEIGHT, blocks):
                for column, value in enumerate((expert, top, at_most(end - top, _HEIGHT))):
                    records.store(blocks[0] * _RECORD + column, value)
                blocks[0] += 1
            both[:] = end, *blocks
        for pair in f.range(0, pairs):
            order.store(take_place(pair), pair.cast("index_cast", "i32"))
    return f.launch(
        "vector.expert_sort", "one task", lambda _: (1, 1), lambda n: _blocks(site, n["rows"]) * (8 * _RECORD)
    )


@register(GroupedLinear, "vector", supports=[FLOATS, "by_slot", "bias", *PACKINGS])
def grouped_linear(site: GroupedLinear, unit: VectorUnit) -> Launch | Declined:
    if site.outputs % unit.lanes:
        return Declined(f"an expert needs a multiple of {unit.lanes} outputs")
    f, layer = Function(unit, site.sizes), site.stacked()
    x, panels = operands(f, layer, site.inputs, paired=site.inputs % 2 == 0)
    sorting = f.input("order", "i32"), f.input("groups", "index")
    product = _GroupedGemm(f, layer, Tiling(), panels, site.experts)
    product.epilogue = pairs = _Pairs(f, x, product, site, *sorting)  # type: ignore[assignment]
    return product.launch("vector.grouped_linear", pairs)


class _GroupedGemm(Gemm):
    def _block(self, one_slab: bool) -> tuple[int, int]:
        return _HEIGHT, super()._block(one_slab)[1]


class _Pairs(DenseRows):
    """The rows of the product, which are pairs in their sorted order, and the places of their results."""

    chooses_group = True

    def __init__(self, f: Function, x: Buffer, product: Gemm, site: GroupedLinear, order: Buffer, records: Buffer):
        super().__init__(f, x, product, ("rows",))
        self._site, self._order, self._records = site, order, records
        self._epilogue: Epilogue = product.epilogue

    def count(self, size: Callable[[str], Any]) -> Any:
        return size("rows") * self._site.slots

    def blocks(self, size: Callable[[str], Any], tallest: int) -> Any:
        return _blocks(self._site, size("rows"))

    def heights(self) -> list[int]:
        pairs = self.count(self.f.size)
        return list(range(TILE_ROWS if isinstance(pairs, Value) else min(pairs, TILE_ROWS), 0, -1))

    def group(self, number: Value) -> Value:
        return self._records[number * _RECORD]

    def begin(self, number: Value, tallest: int, group: Index) -> tuple[Value, Value]:
        self._top, self._first_column = self._records[number * _RECORD + 1], group * self._site.outputs
        return self._top, self._records[number * _RECORD + 2]

    def _pair(self, place: Index) -> Value:
        return self._order[place].cast("index_cast", "index")

    def tile(self, slab: Slab, row: Value, count: Value) -> Tile:
        def start(n: Index) -> Buffer:
            pair = self._pair(self._top + row + n)
            return self.x + ((pair if self._site.by_slot else pair // self._site.slots) * self.inputs + slab.first)

        if (widened := self.widened) is None:
            return lambda n, _: start(n)
        for n in self.f.range(0, count):
            copy_rows(self.f, start(n), 0, widened + n * self.depth, 0, 1, slab.depth, self.inputs % self.f.lanes == 0)
        return lambda n, _: widened + n * self.depth

    def store(self, row: Index, column: Index, total: Value, mask: Value | None, _: None) -> None:
        if bias := self._epilogue.bias:
            total += bias.by(total.type.lanes).load(column, mask)
        self._epilogue.out.store(self._pair(row) * self._site.outputs + column - self._first_column, total, mask)

    def prefetch(self, row: Index, column: Index) -> None:
        self._epilogue.out.prefetch(self._pair(row) * self._site.outputs + column - self._first_column)
