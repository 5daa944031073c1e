"""The steps of a recurrent layer. Each direction of each block of sequences is a series of steps of its own.

A large layer's units are cut into pieces, which a team of tasks shares at every step. So one sequence keeps several
threads busy, and each thread's cache holds only its part of the weights.
"""

from typing import Any

from anychip.core.records import replace
from anychip.core.sizes import ceil_div, round_up
from anychip.core.target import VectorUnit
from anychip.kernels.dsl import cells, elementary
from anychip.kernels.dsl.buffers import BYTES, Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import copy_rows
from anychip.kernels.dsl.values import Index, Value, at_least, at_most, where
from anychip.kernels.features import FLOATS, RECURRENCES
from anychip.kernels.launch import Launch, Sizes
from anychip.kernels.registry import register
from anychip.kernels.sites import Recurrence
from anychip.kernels.vector import teams
from anychip.kernels.vector.gemm import TILE_ROWS
from anychip.kernels.vector.panels import PANEL, FloatPanels, Slab

_WORTH_SHARING = 1 << 17  # weights in a direction
_SHARED_ROWS = 8 * TILE_ROWS  # sequences in a team's block


def _piece(site: Recurrence) -> int:
    """The units in a piece. A gate that starts inside a panel costs each piece one more, so its pieces are larger."""
    is_large = len(site.gates) * site.hidden**2 >= _WORTH_SHARING
    pieces = 2 * ceil_div(site.hidden, 256 if site.hidden % PANEL else 128) if is_large else 1
    return round_up(ceil_div(site.hidden, pieces), PANEL)


def _stages(site: Recurrence, _: VectorUnit) -> list[Recurrence]:
    return [replace(site, stage=stage) for stage in ("reset", "shared")] if _piece(site) < site.hidden else []


@register(Recurrence, "vector", supports=[FLOATS, *RECURRENCES, "stage=reset|shared"], split=_stages)
def recurrence(site: Recurrence, unit: VectorUnit) -> Launch:
    f = Function(unit, site.sizes)
    layer = _Layer(f, site)
    block, pieces = layer.block, ceil_div(site.hidden, layer.units)
    counters = teams.counters(pieces)

    def series(sizes: Sizes) -> Any:
        return ceil_div(sizes["batch"], block) * site.directions

    def state_bytes(sizes: Sizes) -> Any:
        return sizes["batch"] * (site.directions * site.width * BYTES["f32"])

    if site.stage == "reset":
        cleared = f.scratch("index")
        with f.task():
            for place in f.range(0, series({"batch": f.size("batch")}) * counters):
                cleared.store(place, f.value(0))
        return f.launch("vector.recurrence", "reset", lambda _: (1, 1), lambda n: series(n) * counters * BYTES["index"])

    team, spare = f.input("partials", "index") if site.stage == "shared" else None, f.scratch("f32")
    with f.task() as (number, member):
        side, top, length = number % site.directions, number // site.directions * block, f.size("length")
        height, start = at_most(f.size("batch") - top, block), (side * f.size("batch") + top) * site.width
        first, last, spare = layer.state + start, layer.final + start, spare + start
        with f.when(f.value(length).equals(0) & member.equals(0)):
            copy_rows(f, first, site.width, last, site.width, height, site.width)
        alone = ((step, piece) for step in f.range(0, length) for piece in f.range(0, pieces))
        for step, piece in teams.shared_steps(f, team + number * counters, length, pieces) if team else alone:
            # The state goes to and fro between two buffers, and ends in the result.
            is_even = ((length - step) & 1).equals(0)
            old, new = spare.unless(is_even, last).unless(step.equals(0), first), last.unless(is_even, spare)
            layer.step(step, side, top, height, piece * layer.units, old, new)
    config = f"blocks of {block} sequences" + f", steps shared in {pieces} pieces" * bool(team)
    return f.launch("vector.recurrence", config, lambda n: (series(n), pieces if team else 1), state_bytes)


class _Layer:
    """The generator of one step, for a piece of the units and a block of sequences."""

    def __init__(self, f: Function, site: Recurrence) -> None:
        self.f, self.site, self.units = f, site, _piece(site)
        self.gates, self.panels = f.input("gates", site.dtype), FloatPanels(f, site.dtype, site.hidden, paired=False)
        self.bias = f.input("bias", site.dtype) if site.bias else None
        self.state, self.lengths = f.input("state", "f32"), f.input("lengths", "i32") if site.lengths else None
        self.out, self.final = f.result(site.dtype), f.result("f32")
        self.block = TILE_ROWS if site.stage == "all" else _SHARED_ROWS
        self.span = self.units + PANEL * bool(site.hidden % PANEL)  # the sums that are computed for a gate
        self.vectors = 4 if f.unit.registers >= 32 else 2  # in a tile's row
        self.pitch = round_up(len(site.gates) * self.span, self.vectors * f.lanes)
        self.sums = f.stack(self.block * self.pitch)

    def step(self, step: Value, side: Value, top: Value, height: Value, left: Value, old: Buffer, new: Buffer) -> None:
        f, time = self.f, cells.position(self.f, self.site, side, step)
        rows = [f.value(0) if self.lengths else height]  # up to the last sequence that has not ended
        for row in f.range(0, height, carry=rows) if self.lengths else ():
            rows[0] = where(self._is_running(time, top + row), row + 1, rows[0])
        self._multiply(step, side, rows[0], left, old)
        for row in f.range(0, height):
            states = (each + (row * self.site.width + left) for each in (old, new))
            self._activate(side, time, top + row, left, self.sums + row * self.pitch, *states)

    def _is_running(self, time: Value, sequence: Value) -> Value:
        assert self.lengths
        return time < self.lengths[sequence].cast("index_cast", "index")

    def _weight_row(self, side: Value, gate: Index, unit: Value) -> Value:
        return (side * len(self.site.gates) + gate) * self.site.hidden + unit

    def _multiply(self, step: Value, side: Value, rows: Value, left: Value, old: Buffer) -> None:
        """The products of the hidden states with the weights, in whole panels."""
        f, site, wide = self.f, self.site, self.vectors * self.f.lanes
        final = round_up(site.directions * len(site.gates) * site.hidden, PANEL) - f.lanes
        tiles, batch = ceil_div(rows, TILE_ROWS), f.size("batch")
        for strip in f.range(0, self.pitch // wide):
            edge = teams.back_and_forth(step, strip, self.pitch // wide) * wide
            places = [edge + n * f.lanes for n in range(self.vectors)]
            starts = (self._weight_row(side, place // self.span, left) & -PANEL for place in places)
            outputs = [at_most(start + place % self.span, final) for start, place in zip(starts, places, strict=True)]
            for tile in f.range(0, tiles):
                row, end = (n * rows // at_least(tiles, 1) for n in (tile, tile + 1))
                for height in range(min(batch, TILE_ROWS) if isinstance(batch, int) else TILE_ROWS, 0, -1):
                    with f.when((end - row).equals(height)):
                        totals = [f.splat(0)] * (height * self.vectors)
                        hidden = [old + (row + n) * site.width for n in range(height)]
                        for column, _, weights in self.panels.weights(Slab(0, site.hidden), outputs, totals):
                            self.panels.add(totals, [each + column for each in hidden], weights)
                        for cell, total in enumerate(totals):
                            self.sums.store((row + cell // self.vectors) * self.pitch + places[cell % self.vectors], total)

    def _activate(
        self, side: Value, time: Value, sequence: Value, left: Value, sums: Buffer, old: Buffer, new: Buffer
    ) -> None:
        f, site, gates = self.f, self.site, range(len(self.site.gates))
        row, parts = cells.row_of(f, site, side, time, sequence), range(0, site.width, site.hidden)
        given, out = self.gates + (row * len(gates) * site.hidden + left), self.out + (row * site.hidden + left)
        starts = [self._weight_row(side, gate, left) for gate in gates]
        running = f.every_lane(self._is_running(time, sequence)) if self.lengths else None
        for unit, mask in f.vectors(at_most(site.hidden - left, self.units), exact=site.hidden % f.lanes == 0):
            inputs = [given.load(gate * site.hidden + unit, mask) for gate in gates]
            products = [sums.load(gate * self.span + starts[gate] % PANEL + unit, mask) for gate in gates]
            if self.bias:
                products = [products[gate] + self.bias.load(starts[gate] + unit, mask) for gate in gates]
            before = [old.load(part + unit, mask) for part in parts]
            after = cells.next_state(site, inputs, products, before, _sigmoid, elementary.tanh)
            out.store(unit, after[0] if running is None else where(running, after[0], 0), mask)
            for part, kept, value in zip(parts, before, after, strict=True):
                new.store(part + unit, value if running is None else where(running, value, kept), mask)


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + elementary.exp(-x))
