"""The steps of a recurrent layer. Each direction of each block of sequences is a series of steps of its own.

A large layer's units are cut into pieces, which a team of tasks shares at every step. So one sequence keeps several
threads busy, and each thread's cache holds only its part of the weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from anychip.core.records import replace
from anychip.core.sizes import ceil_div, round_up
from anychip.core.target import VectorUnit
from anychip.kernels.dsl import cells, elementary
from anychip.kernels.dsl.buffers import BYTES, Matrix
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import copy_rows
from anychip.kernels.dsl.values import Index, Value, at_most, where
from anychip.kernels.features import CELLS, FLOATS, SEQUENCES
from anychip.kernels.launch import Launch, Sizes
from anychip.kernels.registry import register
from anychip.kernels.sites import Recurrence
from anychip.kernels.vector import teams
from anychip.kernels.vector.gemm import TILE_ROWS
from anychip.kernels.vector.panels import PANEL, FloatPanels, Slab

_WORTH_SHARING = 1 << 17  # weights in a direction
_FETCHING = 8  # products that take as long as bringing a weight from memory
_SHARED_ROWS = 8 * TILE_ROWS  # sequences in a team's block


def _pieces(site: Recurrence) -> int:
    """A gate that starts inside a panel costs each piece one more panel, so its pieces are fewer."""
    is_large = len(site.gates) * site.units * site.hidden >= _WORTH_SHARING
    return 2 * ceil_div(site.units, 256 if site.units % PANEL else 128) if is_large else 1


def _stages(site: Recurrence, _: VectorUnit) -> list[Recurrence]:
    return [replace(site, stage=stage) for stage in ("reset", "shared")] if _pieces(site) > 1 else []


@register(Recurrence, "vector", supports=[FLOATS, *CELLS, *SEQUENCES, "stage=reset|shared"], split=_stages)
def recurrence(site: Recurrence, unit: VectorUnit) -> Launch:
    f = Function(unit, site.sizes)
    layer, pieces = _Layer(f, site), _pieces(site)
    block, counters = layer.block, teams.counters(pieces)

    def series(sizes: Sizes) -> Any:
        return ceil_div(sizes["batch"], block) * site.directions

    def scratch_bytes(sizes: Sizes) -> Any:
        return sizes["batch"] * (site.directions * (site.width + site.units) * BYTES["f32"])

    if site.stage == "reset":
        cleared = f.scratch("index")
        with f.task():
            for place in f.range(0, series({"batch": f.size("batch")}) * counters):
                cleared.store(place, f.value(0))
        return f.launch("vector.recurrence", "reset", lambda _: (1, 1), lambda n: series(n) * counters * BYTES["index"])

    shared, scratch = f.input("partials", "index") if site.stage == "shared" else None, f.scratch("f32")
    batch, length = f.size("batch"), f.size("length")
    with f.task() as (number, member):
        side, top = number % site.directions, number // site.directions * block
        height, start = at_most(batch - top, block), side * batch + top
        first, last, spare = (each + start * site.width for each in (layer.state, layer.final, scratch))
        middle = Matrix(scratch + (batch * site.directions * site.width + start * site.units), site.units)
        with f.when(f.value(length).equals(0) & member.equals(0)):
            copy_rows(f, first, site.width, last, site.width, height, site.width)
        turns = length * site.phases
        alone = ((turn, f.value(0)) for turn in f.range(0, turns))
        products = (height + _FETCHING) * (len(site.gates) * site.units * site.hidden // pieces)
        team = teams.Team(f, shared + number * counters, pieces, products) if shared else None
        for turn, piece in team.share(turns) if team else alone:
            step = turn // site.phases
            # The state goes to and fro between two buffers, and ends in the result.
            is_even = ((length - step) & 1).equals(0)
            old, new = spare.unless(is_even, last).unless(step.equals(0), first), last.unless(is_even, spare)
            states, time = (Matrix(each, site.width) for each in (old, new)), cells.position(f, site, side, step)
            work = _Work(step, time, side, top, height, piece, middle, *states)
            for phase, write in enumerate(layer.phases()):
                with f.when((turn % site.phases).equals(phase)):
                    write(work)
    config = f"blocks of {block} sequences" + f", steps shared in {pieces} pieces" * bool(shared)
    return f.launch("vector.recurrence", config, lambda n: (series(n), pieces), scratch_bytes)


@dataclass(frozen=True)
class _Work:
    """A piece of one step, for `height` sequences from `top` on. The matrices have a row for each of those."""

    step: Value
    time: Value
    side: Value
    top: Value
    height: Value
    piece: Value
    middle: Matrix  # what a step's first phase leaves for its second
    old: Matrix
    new: Matrix


@dataclass(frozen=True)
class _Lanes:
    """A vector of one sequence's units."""

    row: Value  # in the block
    unit: Value
    mask: Value | None

    def of(self, matrix: Matrix, offset: int = 0) -> Value:
        return matrix.row(self.row).load(self.unit + offset, self.mask)


_Sums = dict[str, Callable[[_Lanes], Value]]  # by gate


class _Layer:
    """The generator of a step's phases."""

    def __init__(self, f: Function, site: Recurrence) -> None:
        self.f, self.site, self.block = f, site, TILE_ROWS if site.stage == "all" else _SHARED_ROWS
        self.gates, self.weight = f.input("gates", site.dtype), FloatPanels(f, site.dtype, site.hidden, False)
        self.projection = FloatPanels(f, site.dtype, site.units, False, "projection") if site.projection else None
        self.bias = f.input("bias", site.dtype) if site.bias else None
        self.state, self.lengths = f.input("state", "f32"), f.input("lengths", "i32") if site.lengths else None
        self.out, self.final = f.result(site.dtype), f.result("f32")

    def phases(self) -> list[Callable[[_Work], None]]:
        if self.site.cell == "gru_reset_first":
            return [self._reset, self._update]
        return [self._update, self._project] if self.projection else [self._update]

    def _reset(self, work: _Work) -> None:
        sums = self._gate_sums(work, "r", work.old)
        for lanes in self._lanes(work, self.site.units):
            reset = _sigmoid(self._input(work, lanes, "r") + sums["r"](lanes))
            work.middle.row(lanes.row).store(lanes.unit, reset * lanes.of(work.old), lanes.mask)

    def _update(self, work: _Work) -> None:
        site, carried = self.site, self.site.width - self.site.units
        if site.cell == "gru_reset_first":
            sums = self._gate_sums(work, "z", work.old) | self._gate_sums(work, "n", work.middle)
        else:
            sums = self._gate_sums(work, site.gates, work.old)
        for lanes in self._lanes(work, site.units):
            given = {gate: self._input(work, lanes, gate) for gate in sums}
            past = {gate: read(lanes) for gate, read in sums.items()}
            hidden, *memory = cells.next_state(
                site, given, past, lanes.of(work.old, carried), _sigmoid, elementary.tanh
            )
            if self.projection:
                work.middle.row(lanes.row).store(lanes.unit, hidden, lanes.mask)
            else:
                self._emit(work, lanes, hidden)
            for value in memory:
                self._keep(work, lanes, carried, value)

    def _project(self, work: _Work) -> None:
        assert self.projection
        (read,) = self._multiply(work, self.projection, work.middle, self.site.hidden, work.side, 1)
        for lanes in self._lanes(work, self.site.hidden):
            self._emit(work, lanes, read(lanes))

    def _input(self, work: _Work, lanes: _Lanes, gate: str) -> Value:
        site = self.site
        row = cells.row_of(self.f, site, work.side, work.time, work.top + lanes.row)
        return self.gates.load((row * len(site.gates) + site.gates.index(gate)) * site.units + lanes.unit, lanes.mask)

    def _emit(self, work: _Work, lanes: _Lanes, hidden: Value) -> None:
        row = cells.row_of(self.f, self.site, work.side, work.time, work.top + lanes.row)
        result = where(self.f.every_lane(self._is_running(work, lanes.row)), hidden, 0) if self.lengths else hidden
        self.out.store(row * self.site.hidden + lanes.unit, result, lanes.mask)
        self._keep(work, lanes, 0, hidden)

    def _keep(self, work: _Work, lanes: _Lanes, offset: int, value: Value) -> None:
        if self.lengths:
            value = where(self.f.every_lane(self._is_running(work, lanes.row)), value, lanes.of(work.old, offset))
        work.new.row(lanes.row).store(lanes.unit + offset, value, lanes.mask)

    def _is_running(self, work: _Work, row: Value) -> Value:
        assert self.lengths
        return work.time < self.lengths[work.top + row].cast("index_cast", "index")

    def _share(self, size: int) -> int:
        """A piece's part of so many units."""
        return round_up(ceil_div(size, _pieces(self.site)), PANEL)

    def _lanes(self, work: _Work, size: int) -> Iterator[_Lanes]:
        """A loop over the piece."""
        left, right = (at_most(n * self._share(size), size) for n in (work.piece, work.piece + 1))
        for row in self.f.range(0, work.height):
            for unit, mask in self.f.vectors(right - left, exact=size % self.f.lanes == 0):
                yield _Lanes(row, left + unit, mask)

    def _gate_sums(self, work: _Work, gates: str, x: Matrix) -> _Sums:
        """The products of `x` for some neighbouring gates, with their biases."""
        site, bias = self.site, self.bias
        first = work.side * len(site.gates) + site.gates.index(gates)
        products = self._multiply(work, self.weight, x, site.units, first, len(gates))

        def biased(n: int) -> Callable[[_Lanes], Value]:
            if bias is None:
                return products[n]
            return lambda lanes: products[n](lanes) + bias.load((first + n) * site.units + lanes.unit, lanes.mask)

        return {gate: biased(n) for n, gate in enumerate(gates)}

    def _multiply(
        self, work: _Work, panels: FloatPanels, x: Matrix, size: int, first: Value, count: int
    ) -> list[Callable[[_Lanes], Value]]:
        """The piece's products with `count` matrices of `size` rows, from number `first` on. It takes whole panels."""
        f, vectors = self.f, 4 if self.f.unit.registers >= 32 else 2
        span, wide = self._share(size) + PANEL * bool(size % PANEL), vectors * f.lanes
        pitch, left = round_up(count * span, wide), work.piece * self._share(size)
        sums, last = Matrix(f.stack(self.block * pitch), pitch), round_up((first + count) * size, PANEL) - f.lanes
        rows = [f.value(0) if self.lengths else work.height]  # up to the last sequence that has not ended
        for row in f.range(0, work.height, carry=rows) if self.lengths else ():
            rows[0] = where(self._is_running(work, row), row + 1, rows[0])
        tiles = ceil_div(rows[0], TILE_ROWS)

        def top(matrix: Index) -> Value:
            return (first + matrix) * size + left

        for strip in f.range(0, pitch // wide):
            edge = teams.back_and_forth(work.step, strip, pitch // wide) * wide
            places = [edge + n * f.lanes for n in range(vectors)]
            outputs = [at_most((top(place // span) & -PANEL) + place % span, last) for place in places]
            for tile in f.range(0, tiles):
                row, end = (n * rows[0] // tiles for n in (tile, tile + 1))
                self._tile(panels, outputs, Matrix(x.row(row), x.pitch), end - row, Matrix(sums.row(row) + edge, pitch))

        def reader(n: int) -> Callable[[_Lanes], Value]:
            return lambda lanes: lanes.of(Matrix(sums.start + (top(n) % PANEL - left), pitch), n * span)

        return [reader(n) for n in range(count)]

    def _tile(self, panels: FloatPanels, outputs: list[Value], x: Matrix, rows: Value, sums: Matrix) -> None:
        f, batch = self.f, self.f.size("batch")
        for height in range(min(batch, TILE_ROWS) if isinstance(batch, int) else TILE_ROWS, 0, -1):
            with f.when(rows.equals(height)):
                totals, starts = [f.splat(0)] * (height * len(outputs)), [x.row(n) for n in range(height)]
                for column, _, weights in panels.weights(Slab(0, panels.inputs), outputs, totals):
                    panels.add(totals, [start + column for start in starts], weights)
                for cell, total in enumerate(totals):
                    sums.row(cell // len(outputs)).store(cell % len(outputs) * f.lanes, total)


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + elementary.exp(-x))
