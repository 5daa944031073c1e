"""Flash attention: a workgroup takes a block of one head's queries past every block of keys.

Each query has a lane to itself. Scores are held as [key, query] and results as [value column, query], so the softmax
never adds across lanes, keys and values need no transposing, and no size has to be a multiple of the vector's.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from anychip.kernels.cpu.buffers import Buffer
from anychip.kernels.cpu.elementary import LOG2_E, exp2_of_negative
from anychip.kernels.cpu.function import STACK_BYTES, Function
from anychip.kernels.cpu.tiles import add_outer_product, copy_rows, round_up, transpose
from anychip.kernels.cpu.values import Index, Value, at_least, at_most, fma, where
from anychip.kernels.launch import Launch, ceil_div
from anychip.kernels.sites import Attention
from anychip.targets.target import VectorUnit

LARGEST_HEAD = 256
PLANS = ((64, 64), (64, 32), (32, 64), (32, 32), (16, 32), (16, 16))

# The running maximum starts here rather than at -inf, so that a block of hidden keys never computes inf - inf.
_LOWEST = -3.4028234663852886e38


@dataclass(frozen=True)
class _Plan:
    queries: int  # in a block
    keys: int
    tile_vectors: int  # a tile of sums in registers is this many vectors of queries, by `tile_rows`
    tile_rows: int
    head_pitch: int  # the head and value sizes, rounded up to whole tiles and vectors
    value_pitch: int

    @staticmethod
    def of(site: Attention, unit: VectorUnit) -> "_Plan":
        """The largest blocks that fit on the stack."""
        head, value = (round_up(size, max(unit.lanes, 8)) for size in (site.head_size, site.value_size))
        wanted = round_up(site.sizes["queries"].value or 64, 16)
        for queries, keys in PLANS:
            vectors = min(queries // unit.lanes, unit.registers // 8)
            plan = _Plan(queries, keys, vectors, min(8, unit.registers // 2 // vectors), head, value)
            if queries < 2 * wanted and 4 * plan.stack_elements <= STACK_BYTES:
                break
        return plan

    @property
    def staged_pitch(self) -> int:
        return max(self.head_pitch, self.value_pitch)

    @property
    def staged_elements(self) -> int:
        return max(self.keys * self.staged_pitch, 16 * self.keys)

    @property
    def stack_elements(self) -> int:
        return self.queries * (self.head_pitch + self.value_pitch + self.keys + 3) + self.staged_elements + self.keys


@dataclass(frozen=True)
class _Matrix:
    """One head of an operand."""

    start: Buffer
    pitch: Index

    def row(self, index: Index) -> Buffer:
        return self.start + index * self.pitch


def flash_attention(site: Attention, unit: VectorUnit) -> Launch:
    plan = _Plan.of(site, unit)
    f = Function(unit, site.sizes)
    with f.task() as (block, item):
        batch, head = item // site.heads, item % site.heads
        kv_head = head // (site.heads // site.kv_heads)

        def matrix(name: str, buffer: Buffer, head: Value) -> _Matrix:
            start = f.size(f"{name}_offset") + batch * f.size(f"{name}_batch") + head * f.size(f"{name}_head")
            return _Matrix(buffer + start, f.size(f"{name}_row"))

        q = matrix("q", f.input("q", site.dtype), head)
        k = matrix("k", f.input("k", site.dtype), kv_head)
        v = matrix("v", f.input("v", site.dtype), kv_head)
        mask = matrix("mask", f.input("mask", site.mask), head) if site.mask else None
        out = matrix("out", f.result(site.dtype), head)

        # Last block first: under a causal mask it has the most work, and should not be left to the end.
        top = (ceil_div(f.size("queries"), plan.queries) - 1 - block) * plan.queries
        height = at_most(f.size("queries") - top, plan.queries)
        keys = at_most(top + height, f.size("keys")) if site.causal else f.size("keys")

        state = _Block(f, site, plan, top, height)
        state.begin(q)
        for first in f.range(0, keys, plan.keys):
            count = at_most(keys - first, plan.keys)
            if mask:
                state.read_mask(mask, first, count)
            state.score(k, first, count)
            state.weigh(first, count)
            state.accumulate(v, first, count)
        state.finish(out)

    return f.launch(
        "vector.flash_attention",
        f"{plan.queries} queries x {plan.keys} keys",
        lambda sizes: (ceil_div(sizes["queries"], plan.queries), sizes["batch"] * site.heads),
    )


class _Block:
    """The steps for queries `top` to `top + height`. Lanes past the last query hold rubbish that is never stored."""

    def __init__(self, f: Function, site: Attention, plan: _Plan, top: Value, height: Value) -> None:
        self.f, self.site, self.plan, self.top, self.height = f, site, plan, top, height
        self.queries = _Matrix(f.stack(plan.head_pitch * plan.queries), plan.queries)
        self.scores = _Matrix(f.stack(plan.keys * plan.queries), plan.queries)
        self.results = _Matrix(f.stack(plan.value_pitch * plan.queries), plan.queries)
        self.maxima, self.totals, self.decays = (f.stack(plan.queries) for _ in range(3))
        # Operands pass through here, to be widened, and because their own strides often collide in the cache.
        self.staged = f.stack(plan.staged_elements)
        self.key_mask = f.stack(plan.keys) if site.mask and site.sizes["mask_row"].value == 0 else None
        self.tile_lanes = range(0, plan.tile_vectors * f.lanes, f.lanes)

    def begin(self, q: _Matrix) -> None:
        f, plan = self.f, self.plan
        for lane, rows in self._groups():
            copy_rows(f, q.row(self.top + lane), q.pitch, self.staged, plan.head_pitch, rows, self.site.head_size)
            for column in f.range(0, self.site.head_size, f.lanes):
                transpose(f, self.staged + column, plan.head_pitch, self.queries.row(column) + lane, plan.queries)
        for lane in f.range(0, plan.queries, f.lanes):
            self.maxima.store(lane, f.splat(_LOWEST))
            self.totals.store(lane, f.splat(0))
        for start in f.range(0, plan.value_pitch * plan.queries, f.lanes):
            self.results.start.store(start, f.splat(0))

    def read_mask(self, mask: _Matrix, first: Value, count: Value) -> None:
        """As numbers to add: in `key_mask` if all queries share them, and otherwise in `scores`."""
        f, plan = self.f, self.plan
        if self.key_mask:
            self._read_mask_row(mask.start, first, count, self.key_mask)
            return
        for lane, rows in self._groups():
            for row in f.range(0, rows):
                self._read_mask_row(mask.row(self.top + lane + row), first, count, self.staged + row * plan.keys)
            for key in f.range(0, count, f.lanes):
                transpose(f, self.staged + key, plan.keys, self.scores.row(key) + lane, plan.queries)

    def score(self, k: _Matrix, first: Value, count: Value) -> None:
        """Scaled and masked. The last tile may score keys past `count`, which the later steps do not read."""
        f, site, plan = self.f, self.site, self.plan
        copy_rows(f, k.row(first), k.pitch, self.staged, plan.head_pitch, count, site.head_size)
        for lane in self._tiles():
            for key in f.range(0, count, plan.tile_rows):
                cells = [(key + row, lane + offset) for row in range(plan.tile_rows) for offset in self.tile_lanes]
                sums = [f.splat(0) for _ in cells]
                for column in f.range(0, site.head_size, carry=sums):
                    keys = self.staged + (key * plan.head_pitch + column)
                    queries = [self.queries.row(column).load(lane + offset) for offset in self.tile_lanes]
                    add_outer_product(sums, (keys[row * plan.head_pitch] for row in range(plan.tile_rows)), queries)
                for (row, query), total in zip(cells, sums, strict=True):
                    if site.mask:
                        added = self.key_mask[row] if self.key_mask else self.scores.row(row).load(query)
                        self.scores.row(row).store(query, fma(total, site.scale, added))
                    else:
                        self.scores.row(row).store(query, total * site.scale)

    def weigh(self, first: Value, count: Value) -> None:
        """Turn scores into weights, relative to each query's largest score so far."""
        f = self.f
        for lane in self._tiles():
            lanes = [lane + offset for offset in self.tile_lanes]
            if self.site.causal:
                for key in f.range(at_least(self.top + lane - first, 0), count):
                    for query in lanes:
                        hidden = f.positions(self.top + query) < (first + key).cast("index_cast", "i32")
                        row = self.scores.row(key)
                        row.store(query, where(hidden, -math.inf, row.load(query)))
            before = [self.maxima.load(query) for query in lanes]
            maxima = before.copy()
            for key in f.range(0, count, carry=maxima):
                maxima[:] = (at_least(maxima[n], self.scores.row(key).load(query)) for n, query in enumerate(lanes))
            totals = [f.splat(0) for _ in lanes]
            for key in f.range(0, count, carry=totals):
                for n, query in enumerate(lanes):
                    weight = _exp_below(self.scores.row(key).load(query), maxima[n])
                    self.scores.row(key).store(query, weight)
                    totals[n] += weight
            for n, query in enumerate(lanes):
                decay = _exp_below(before[n], maxima[n])
                self.decays.store(query, decay)
                self.maxima.store(query, maxima[n])
                self.totals.store(query, fma(self.totals.load(query), decay, totals[n]))

    def accumulate(self, v: _Matrix, first: Value, count: Value) -> None:
        f, plan = self.f, self.plan
        copy_rows(f, v.row(first), v.pitch, self.staged, plan.value_pitch, count, self.site.value_size)
        for lane in self._tiles():
            for column in f.range(0, self.site.value_size, plan.tile_rows):
                cells = [(column + row, lane + offset) for row in range(plan.tile_rows) for offset in self.tile_lanes]
                sums = [f.splat(0) for _ in cells]
                for key in f.range(0, count, carry=sums):
                    values = self.staged + (key * plan.value_pitch + column)
                    weights = [self.scores.row(key).load(lane + offset) for offset in self.tile_lanes]
                    add_outer_product(sums, (values[row] for row in range(plan.tile_rows)), weights)
                for (row, query), total in zip(cells, sums, strict=True):
                    results = self.results.row(row)
                    results.store(query, fma(results.load(query), self.decays.load(query), total))

    def finish(self, out: _Matrix) -> None:
        f, site, plan = self.f, self.site, self.plan
        for lane, rows in self._groups():
            total = self.totals.load(lane)
            self.totals.store(lane, where(total.equals(0), 0 if site.empty_rows == "zero" else math.nan, 1 / total))
            for column in f.range(0, site.value_size, f.lanes):
                transpose(f, self.results.row(column) + lane, plan.queries, self.staged + column, plan.value_pitch)
            for row in f.range(0, rows):
                factor = self.totals[lane + row]
                for column, mask in f.vectors(site.value_size):
                    result = self.staged.load(row * plan.value_pitch + column) * factor
                    out.row(self.top + lane + row).store(column, result, mask)

    def _groups(self) -> Iterator[tuple[Value, Value]]:
        """A loop over the queries, a vector at a time: the first of them, and how many."""
        for lane in self.f.range(0, self.height, self.f.lanes):
            yield lane, at_most(self.height - lane, self.f.lanes)

    def _tiles(self) -> Iterator[Value]:
        return self.f.range(0, self.height, self.tile_lanes.stop)

    def _read_mask_row(self, row: Buffer, first: Value, count: Value, target: Buffer) -> None:
        f, stride = self.f, self.f.size("mask_column")
        lanes = f.lanes if self.site.sizes["mask_column"].value == 1 else 1
        for key, tail in f.vectors(
            count, lanes, exact=self.site.sizes["keys"].divisible_by(lanes) and not self.site.causal
        ):
            added = row.by(lanes).load((first + key) * stride, tail)
            if self.site.mask == "bool":
                added = where(added.equals(0), -math.inf, f.splat(0, lanes))
            target.store(key, added)


def _exp_below(score: Value, maximum: Value) -> Value:
    """Subtracting first matters: a score near the lowest float would overflow if it were scaled."""
    return exp2_of_negative((score - maximum) * LOG2_E)
