"""A blocked GEMM on weights that are stored in panels: the heart of linear layers and convolutions.

A task makes one block of the result, a strip of columns at a time. It takes the strip's weights in slabs small enough
to stay in cache while every tile of rows passes over them. A tile's sums are in registers, and between slabs they wait
on the stack. Quantized weights are unpacked in registers by a short tile, and once for each slab for the tall ones.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from anychip.core.sizes import ceil_div, round_up
from anychip.kernels.dsl.buffers import BYTES, CACHE_LINE, Buffer, Matrix
from anychip.kernels.dsl.function import Function, StackError
from anychip.kernels.dsl.kahan import carry_before_slab
from anychip.kernels.dsl.tiles import fill
from anychip.kernels.dsl.values import Index, Type, Value, at_most, paired, where
from anychip.kernels.launch import (
    MAX_CHAIN,
    Candidates,
    Launch,
    Sizes,
)
from anychip.kernels.sites import Convolution, Linear
from anychip.kernels.vector import int4_gemv
from anychip.kernels.vector.epilogue import Epilogue
from anychip.kernels.vector.packed import DecodedPanels
from anychip.kernels.vector.panels import PANEL, FloatPanels, Panels, Slab, Step, add_pairs

TILE_ROWS = 6
_STRIP = 64  # sums in a row
_SHORT = 2  # rows in a tile that unpacks weights for itself
_CHAINS = 8  # independent sums that keep the multipliers busy
_SLAB_DEPTH = 256  # in 32-bit words
_CACHED_WEIGHTS = 1 << 16  # so few stay in the second-level cache
_SHALLOW = 1 << 13  # words of weights in a block
_WORTH_PREFETCHING = 64  # inputs
_STRIPS_AHEAD = 2  # that a short tile fetches, since its thread is likely to take that strip next
_TASK_PRODUCTS = 1 << 19  # enough work to be worth handing to a thread


Tile = Callable[[int, Value], Buffer]  # the inputs of one of its rows, in one of the slab's runs


@dataclass(frozen=True)
class Tiling:
    """The block sizes that a tuner may vary. A field that is 0 follows from the site."""

    vectors: int = 0  # in a tile's row
    tiles: int = 0  # in a block's column
    depth: int = _SLAB_DEPTH
    products: int = _TASK_PRODUCTS


_TILINGS = {
    "direct": Tiling(),  # in place of Winograd's method
    **{f"blocks of {tiles} tiles": Tiling(tiles=tiles) for tiles in (44, 22, 8)},
    **{f"slabs of {depth}": Tiling(depth=depth) for depth in (128, 512)},
    "large tasks": Tiling(products=1 << 22),
    **{f"{vectors} vectors": Tiling(vectors=vectors) for vectors in (4, 3, 2)},
}


def tiled_configs(build: Callable[[Tiling], Launch]) -> Candidates:
    def attempt(tiling: Tiling) -> Launch | None:
        try:
            return build(tiling)
        except StackError:
            return None

    return {name: partial(attempt, tiling) for name, tiling in _TILINGS.items()}


class Rows(ABC):
    """The left side of the product. `size` gives a size by name, in the kernel or for its launch."""

    f: Function
    depth: int  # inputs in the deepest slab
    chooses_group = False  # a block meets only the weights of its `group`, and not each group's

    @abstractmethod
    def count(self, size: Callable[[str], Any]) -> Any: ...

    def blocks(self, size: Callable[[str], Any], tallest: int) -> Any:
        return ceil_div(self.count(size), tallest)

    def begin(self, number: Value, tallest: int, group: Index) -> tuple[Value, Value]:
        """Start on a block. Returns its first row and its height. The tiles are shared out evenly."""
        total, blocks = self.count(self.f.size), self.blocks(self.f.size, tallest)
        top, end = (n * ceil_div(total, TILE_ROWS) // blocks * TILE_ROWS for n in (number, number + 1))
        return top, at_most(end, total) - top

    def group(self, number: Value) -> Value:
        raise NotImplementedError

    def heights(self) -> list[int]:
        return tile_heights(self.count(self.f.size))

    @abstractmethod
    def slabs(self) -> Iterator[Slab]:
        """A loop."""

    @abstractmethod
    def tile(self, slab: Slab, row: Value, count: Value) -> Tile:
        """`count` rows from number `row` of the block on, as the panels' `operand`."""

    def depth_of(self, slab: Slab, row: Value, height: int, run: Value) -> Index:
        """The inputs of a tile's run that have to be multiplied: none, if they are all padding."""
        return slab.depth


class Gemm:
    """The generator of a GEMM's cache blocks and register tiles."""

    def __init__(
        self, f: Function, site: Linear | Convolution, tiling: Tiling, panels: Panels, groups: int = 1
    ) -> None:
        self.f, self.site, self.tiling, self.panels, self.groups = f, site, tiling, panels, groups
        self.inputs, self.gated = panels.inputs, isinstance(site, Linear) and site.gated
        self.per_lane = 4 // BYTES[panels.operand]  # of a row's elements
        self.max_depth = tiling.depth * self.per_lane
        self.epilogue = Epilogue(f, site)
        self.outputs = site.outputs // groups
        # The sums, a row of weights and one input must fit in registers.
        choices = ((4,) if self.gated else (4, 3, 2, 1)) if f.unit.registers >= 32 else (2,)
        choices = (tiling.vectors,) if tiling.vectors in choices else choices
        self.vectors = min(choices, key=lambda n: round_up(self.outputs, n * f.lanes) * (1 + 1 / (4 * n * n)))
        self.width = self.vectors * f.lanes // (2 if self.gated else 1)  # outputs in a tile

    def launch(self, kernel: str, rows: Rows) -> Launch:
        f, pitch, one_slab = self.f, self.vectors * self.f.lanes, rows.depth >= self.inputs
        block_rows, columns = self._block(one_slab)
        self.abreast = self._abreast(one_slab, columns)
        blocks, strip = ceil_div(self.outputs, columns), self.abreast * self.width
        sums = f.stack((TILE_ROWS if one_slab else block_rows * self.abreast) * pitch, self.panels.sums)
        long = self.inputs > MAX_CHAIN and self.panels.sums == "f32" and not one_slab
        highs = f.stack(block_rows * self.abreast * pitch) if long else None
        words = rows.depth * pitch // self.per_lane
        unpacks = self.panels.laborious and max(rows.heights()) > _SHORT
        unpacked = Matrix(f.stack(self.abreast * words, self.panels.sums), words) if unpacks else None
        # With few inputs, passing the sums through memory would take as long as making them.
        cheap = self.site.activation in (None, "relu", "relu6") and not self.gated
        direct = one_slab and cheap and self.outputs % self.width == 0

        with f.task() as (column_block, row_block):
            group = rows.group(row_block) if rows.chooses_group else column_block // blocks
            top, height = rows.begin(row_block, block_rows, group)
            start, end = group * self.outputs + column_block % blocks * columns, (group + 1) * self.outputs
            stop = at_most(start + columns, end)
            for edge in f.range(start, stop, strip):
                abreast = at_most(ceil_div(stop - edge, self.width), self.abreast) if self.abreast > 1 else 1
                if not one_slab:
                    fill(f, sums, round_up(height, TILE_ROWS) * (self.abreast * pitch), 0)
                for slab in rows.slabs():
                    last = one_slab or f.value(slab.first + slab.extent).equals(self.inputs)
                    if highs:
                        count = round_up(height, TILE_ROWS) * (self.abreast * pitch)
                        carry_before_slab(f, sums, highs, count, f.value(slab.first), slab.extent, self.inputs)
                    if unpacked:
                        with f.when(height > _SHORT):
                            for across in f.range(0, abreast):
                                self._unpack(slab, edge + across * self.width, unpacked.row(across))
                    for row in f.range(0, height, TILE_ROWS):
                        tall = at_most(height - row, TILE_ROWS)
                        x = rows.tile(slab, row, tall)
                        for across in f.range(0, abreast):
                            left, ahead = edge + across * self.width, self._ahead(slab, edge, row // TILE_ROWS, across)
                            its_sums = sums + (0 if one_slab else (row * self.abreast + across * TILE_ROWS) * pitch)
                            if self.inputs >= _WORTH_PREFETCHING:
                                with f.when(last):
                                    self._prefetch_results(top + row, tall, left, end)
                            for size in rows.heights():
                                with f.when(tall.equals(size)):
                                    ready = unpacked.row(across) if unpacked and size > _SHORT else None
                                    depth = partial(rows.depth_of, slab, row, size)
                                    totals = self._multiply(x, size, slab, depth, left, ready, ahead)
                                    if direct and size == TILE_ROWS:
                                        self._finish_in_registers(totals, top + row, left)
                                    else:
                                        store_sums(its_sums, totals, add=not one_slab)
                            with f.when(tall < TILE_ROWS if direct else last):
                                self._finish(Matrix(its_sums, pitch), top + row, tall, left, end)

        def tasks(sizes: Sizes) -> tuple[Any, Any]:
            return blocks * (1 if rows.chooses_group else self.groups), rows.blocks(sizes.__getitem__, block_rows)

        config = f"{TILE_ROWS}x{pitch} tiles, {block_rows}x{columns} blocks, slabs of {rows.depth}{self.panels.note}"
        return f.launch(kernel, config, tasks)

    def _block(self, one_slab: bool) -> tuple[int, int]:
        """A task's rows and columns.

        Tall blocks read the weights less often, but a small layer needs short ones to have work for many threads.
        """
        pitch, sums = self.vectors * self.f.lanes, self.site.outputs * (1 + self.gated)
        rows = TILE_ROWS * (
            self.tiling.tiles or (4 if sums * self.inputs <= _CACHED_WEIGHTS else 8 if sums < 512 else 22)
        )
        strips = max(_STRIP // pitch, self.tiling.products // (rows * pitch * self.inputs), 1)
        columns = round_up(ceil_div(self.outputs, ceil_div(self.outputs, strips * self.width)), self.width)
        return rows * (
            min(max(self.tiling.products // (rows * columns * self.inputs), 1), 16) if one_slab else 1
        ), columns

    def _abreast(self, one_slab: bool, columns: int) -> int:
        """How many tiles go side by side. A shallow layer is bound by its results, so it writes whole rows in order.
        Narrow tiles fill a strip, so that rows are fetched and staged no more often than for wide ones."""
        if one_slab and self.inputs * columns <= _SHALLOW * self.per_lane:
            return columns // self.width
        return min(_STRIP // (self.vectors * self.f.lanes), columns // self.width) if self.f.lanes < 16 else 1

    def _unpack(self, slab: Slab, left: Value, target: Buffer) -> None:
        held: list[list[Value]] = []
        for first, n, weights in self.panels.weights(Slab(slab.first, slab.extent), self._outputs(left), []):
            held = [*held[: n % self.per_lane], weights]
            for number, parts in enumerate(zip(*held, strict=True)) if len(held) == self.per_lane else ():
                vector = paired(parts[0], parts[1], 0x8000) if parts[1:] else parts[0]
                target.store(((first + n) // self.per_lane * self.vectors + number) * self.f.lanes, vector)

    def _unpacked(self, slab: Slab, source: Buffer, carry: list[Value]) -> Iterator[Step]:
        lanes = self.f.lanes
        for first in self.f.range(0, slab.depth, self.per_lane, carry):
            yield (
                first,
                0,
                [source.load(first * (self.vectors * lanes // self.per_lane) + n * lanes) for n in range(self.vectors)],
            )

    def _multiply(
        self, x: Tile, height: int, slab: Slab, depth: Callable[[Value], Index], left: Value, ready: Buffer | None,
        ahead: Buffer,
    ) -> list[Value]:  # fmt: skip
        """A tile's sums, by row. `ready` has the slab's weights, if they have been unpacked."""
        f, panels, cells = self.f, self.panels, height * self.vectors
        lead = _STRIPS_AHEAD * max(self.abreast * self.width, PANEL)  # outputs
        if (
            isinstance(panels, DecodedPanels)
            and panels.packing.element == "int4"
            and panels.packing.group
            and not ready
        ):
            totals = [f.splat(0)] * cells
            for run in f.range(0, slab.runs, carry=totals):
                part, starts = Slab(slab.first + run * slab.depth, slab.depth), [x(row, run) for row in range(height)]
                int4_gemv.add_products(panels, totals, starts, part, self._outputs(left), lead)
            return totals
        # In a short tile, the inputs that are unrolled take turns to add to several copies of the sums.
        copies = min(max(_CHAINS // cells, 1), 4) if panels.laborious and panels.sums == "f32" and not ready else 1
        totals = [f.constant(0, Type(panels.sums, f.lanes))] * (cells * copies)
        for run in f.range(0, slab.runs, carry=totals):
            part = Slab(slab.first + run * slab.depth, depth(run) if isinstance(panels, FloatPanels) else slab.depth)
            starts = [x(row, run) for row in range(height)]
            if ready:
                steps = self._unpacked(part, ready + run * slab.depth * (self.vectors * f.lanes), totals)
            else:
                steps = panels.weights(part, self._outputs(left), totals)
            for first, n, weights in steps:
                if n == 0 and height <= _SHORT and isinstance(panels, DecodedPanels):
                    for output in self._outputs(left)[:: max(PANEL // f.lanes, 1)]:
                        panels.at(output + lead, part.first + first).prefetch(0)
                elif n == 0 and self.inputs >= _WORTH_PREFETCHING:
                    ahead.prefetch((run * slab.depth + first) * max(panels.pitch // self.abreast, 1))
                mine = slice(n % copies * cells, (n % copies + 1) * cells)
                add = add_pairs if ready and self.per_lane == 2 else panels.add
                add(sums := totals[mine], [start + (first + n) for start in starts], weights)
                totals[mine] = sums
        return [panels.settled(reduce(Value.__add__, totals[cell::cells])) for cell in range(cells)]

    def _outputs(self, left: Value) -> list[Value]:
        return [self._output(left, number) for number in range(self.vectors)]

    def _output(self, left: Value, number: Index) -> Value:
        """The first of one of a tile's vectors. Past the last panel it repeats that, and those sums are dropped."""
        each, outputs = self.width // self.f.lanes, self.site.outputs
        output = left + number % each * self.f.lanes + number // each * outputs
        return at_most(output, round_up(outputs * (1 + self.gated), PANEL) - self.f.lanes)

    def _ahead(self, slab: Slab, edge: Value, turn: Value, across: Value) -> Buffer:
        """The address to prefetch.

        The rows of tiles take turns to fetch a panel of the next slab, so that memory is busy meanwhile.
        """
        extent, strip = slab.extent, self.abreast * self.width
        following = self.f.value(slab.first + extent)
        wraps, panels = following.equals(self.inputs), ceil_div(strip, PANEL)
        output = self._output(where(wraps, edge + strip, edge) + turn % panels * PANEL, 0)
        output += turn // panels % 2 * self.site.outputs if self.gated else 0
        return self.panels.at(output, where(wraps, 0, following)) + across * extent * self.panels.pitch // self.abreast

    def _prefetch_results(self, top: Value, height: Value, left: Value, end: Value) -> None:
        for row in self.f.range(top, top + height):
            for column in range(0, self.width, CACHE_LINE // BYTES[self.site.dtype]):
                self.epilogue.prefetch(row, at_most(left + column, end - 1))

    def _finish_in_registers(self, totals: list[Value], top: Value, left: Value) -> None:
        for cell, total in enumerate(totals):
            row, vector = divmod(cell, self.vectors)
            self._store(top + row, left + vector * self.f.lanes, total)

    def _finish(self, sums: Matrix, top: Value, height: Value, left: Value, end: Value) -> None:
        # An activation is one long chain of dependent steps: wide vectors run several chains side by side.
        f = self.f
        lanes = self.width if self.outputs % self.width == 0 else f.lanes
        for row in f.range(0, height):
            line = sums.row(row).by(lanes)
            for column, mask in f.vectors(at_most(end - left, self.width), lanes, exact=self.outputs % lanes == 0):
                partner = line.load(self.width + column) if self.gated else None
                self._store(top + row, left + column, line.load(column), mask, partner)

    def _store(
        self, row: Value, column: Value, total: Value, mask: Value | None = None, partner: Value | None = None
    ) -> None:
        if partner is not None:
            partner = self.panels.scaled(row, self.site.outputs + column, partner, mask)
        self.epilogue.store(row, column, self.panels.scaled(row, column, total, mask), mask, partner)


def tile_heights(rows: Index) -> list[int]:
    """The heights that occur when `rows` rows are cut into tiles."""
    if isinstance(rows, Value):
        return list(range(TILE_ROWS, 0, -1))
    return [height for height in dict.fromkeys((min(rows, TILE_ROWS), rows % TILE_ROWS)) if height]


def store_sums(sums: Buffer, totals: list[Value], add: bool) -> None:
    for cell, total in enumerate(totals):
        place = cell * total.type.lanes
        sums.store(place, sums.load(place) + total if add else total)


def even_depth(inputs: int, max_depth: int) -> int:
    """The depth of slabs that share `inputs` about equally, in whole vectors."""
    return round_up(math.ceil(inputs / math.ceil(inputs / max_depth)), 16)
