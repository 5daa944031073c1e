"""Flash attention: a task takes a block of one head's queries past every block of keys.

Each query has a lane to itself. Scores are held as [key, query] and results as [value column, query], so the softmax
never adds across lanes, keys and values need no transposing, and no size has to be a multiple of the vector's.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from anychip.core.sizes import ceil_div, round_up
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import BYTES, CACHE_LINE, FP8_FACTOR, Buffer, Matrix
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.kahan import SEGMENT, carry, ends_segment
from anychip.kernels.dsl.tiles import add_outer_product, copy_rows, fill, transpose
from anychip.kernels.dsl.values import Index, Value, at_least, at_most, dot_pairs, fma, paired, shuffle, where
from anychip.kernels.features import FLOATS, MASKS
from anychip.kernels.launch import (
    Declined,
    Launch,
    decline_attention,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Attention, Size
from anychip.kernels.vector.decode_attention import attend_one_query
from anychip.kernels.vector.heads import LOWEST, Head, Rows, exp_below

MAX_HEAD_SIZE = 512
BLOCKS = ((64, 64), (64, 32), (32, 64), (32, 32), (16, 32), (16, 16))  # queries and keys, fastest first
_CACHE_BYTES = 56 * 1024  # for all of a block, which is about what the first-level cache holds
_SMALL_BUFFERS = 2048  # bytes of stack, for those with one number per query or key


@dataclass(frozen=True)
class Blocking:
    """The sizes of attention's blocks and register tiles."""

    queries: int  # in a block
    keys: int
    tile_queries: int  # a tile of sums fills half of the registers
    tile_rows: int
    head_pitch: int  # the head and value sizes, rounded up to whole tiles and vectors
    value_pitch: int
    pack: int  # elements in a word of the staged operands: 2 where bf16 is multiplied as it is

    @staticmethod
    def of(site: Attention, unit: VectorUnit) -> "Blocking":
        pack = 2 if unit.bf16_dot and site.dtype == "bf16" else 1
        head, value = (round_up(n, max(unit.lanes, 8)) for n in (ceil_div(site.head_size, pack), site.value_size))
        wanted = round_up(site.sizes["queries"].value or 64, 16)
        for queries, keys in BLOCKS:
            vectors = min(queries // unit.lanes, unit.registers // 8)
            plan = Blocking(
                queries, keys, vectors * unit.lanes, min(8, unit.registers // 2 // vectors), head, value, pack
            )
            elements = queries * (head + value + keys) + plan.staged_elements
            if queries < 2 * wanted and 4 * elements + _SMALL_BUFFERS <= _CACHE_BYTES:
                break
        return plan

    def __str__(self) -> str:
        return f"{self.queries} queries x {self.keys} keys" + ", bf16 dot products" * (self.pack == 2)

    @property
    def staged_elements(self) -> int:
        return self.keys * max(self.head_pitch, self.value_pitch, 16)  # 16: a vector of queries' masks


@register(Attention, "vector", supports=[FLOATS, MASKS, "causal", "empty_rows=nan", "window", "fill"])
def flash_attention(site: Attention, unit: VectorUnit) -> Launch | Declined:
    if declined := decline_attention(site, MAX_HEAD_SIZE, MAX_HEAD_SIZE):
        return declined
    plan, f = Blocking.of(site, unit), Function(unit, site.sizes)
    with f.task() as (number, item):
        head = Head(f, site, item)
        # Last block first: under a causal mask it has the most work, and should not be left to the end.
        top = (ceil_div(f.size("queries"), plan.queries) - 1 - number) * plan.queries
        attend(head, plan, top, at_most(f.size("queries") - top, plan.queries))

    return f.launch(
        "vector.flash_attention",
        str(plan),
        lambda sizes: (ceil_div(sizes["queries"], plan.queries), sizes["batch"] * site.heads),
    )


def attend(head: Head, plan: Blocking, top: Value, height: Value) -> None:
    f, known = head.f, head.site.sizes["queries"].value
    few = f.lanes // 2  # up to here, one query at a time is faster
    if known is None or 0 < known % plan.queries <= few:
        with f.when(height < few + 1):
            for query in f.range(top, top + height):
                attend_one_query(head, query)
    if known is None or known > few:
        with f.when(height > few):
            _Block(head, plan, top, height).attend()


def _dequantized(stored: Rows, row: Value, lanes: int) -> Callable[[Index, Value | None], Value]:
    """A function that loads from a row of fp8 codes, as `Buffer.load` does."""
    assert stored.scales
    codes, scale = stored.elements.row(row).by(lanes), stored.scales.row(row)[stored.half] * FP8_FACTOR
    return lambda start, mask: codes.load(start, mask) * scale


class _Block:
    """Queries `top` to `top + height`. Lanes past the last query hold rubbish that is never stored."""

    def __init__(self, head: Head, plan: Blocking, top: Value, height: Value) -> None:
        f, site = head.f, head.site
        self.f, self.site, self.head, self.plan, self.top, self.height = f, site, head, plan, top, height
        self.begin, self.keys = head.seen_by(top, height)
        self.queries, self.scores, self.results = (
            Matrix(f.stack(rows * plan.queries), plan.queries)
            for rows in (plan.head_pitch, plan.keys, plan.value_pitch + 1)
        )
        self.totals = self.results.row(plan.value_pitch)
        self.maxima, self.decays = (f.stack(plan.queries) for _ in range(2))
        # Operands pass through here, to be widened, and because their own strides often collide in the cache.
        self.staged = f.stack(plan.staged_elements)
        self.key_mask = f.stack(plan.keys) if head.mask and site.sizes["mask_row"].value == 0 else None
        self.offsets = range(0, plan.tile_queries, f.lanes)
        self.words, self.multiply = ceil_div(site.head_size, plan.pack), fma if plan.pack == 1 else dot_pairs

    def attend(self) -> None:
        f, known = self.f, self.site.sizes.get("keys", Size()).value
        self._begin()
        for first in f.range(self.begin, self.keys, self.plan.keys):
            count = at_most(self.keys - first, self.plan.keys)
            with f.when(self._read_mask(first, count) if self.head.mask else True):
                self._score(first, count)
                self._weigh(first, count)
                self._accumulate(first, count)
            if known is None or known > SEGMENT:
                done, last = first - self.begin, (first + count).equals(self.keys)
                with f.when(ends_segment(done, count) | (last & (done + count > SEGMENT))):
                    self._carry(done < SEGMENT, last)
        self._finish()

    def _carry(self, first: Value, last: Value) -> None:
        """Kahan's carry.

        The high parts are relative to the maxima at the carry before. After the `last`, the low ones are whole.
        """
        f, plan, rows = self.f, self.plan, self.site.value_size
        highs = Matrix(f.stack((rows + 2) * plan.queries), plan.queries)  # of the results, the totals, and the maxima
        for lane, _ in self._groups():
            maximum = self.maxima.load(lane)
            decay = exp_below(highs.row(rows + 1).load(lane), maximum)
            highs.row(rows + 1).store(lane, maximum)
            for row in f.range(0, rows + 1):
                lows = self.results.row(where(row < rows, row, plan.value_pitch))
                high, low = carry(where(first, 0.0, highs.row(row).load(lane) * decay), lows.load(lane))
                highs.row(row).store(lane, high)
                lows.store(lane, where(last, high, low))

    def _begin(self) -> None:
        f, plan, q = self.f, self.plan, self.head.q
        for lane, rows in self._groups():
            self._stage(q, self.top + lane, rows)
            for column in f.range(0, self.words, f.lanes):
                transpose(f, self.staged + column, plan.head_pitch, self.queries.row(column) + lane, plan.queries)
        fill(f, self.maxima, plan.queries, LOWEST)
        fill(f, self.totals, plan.queries, 0)
        fill(f, self.results.start, plan.value_pitch * plan.queries, 0)

    def _stage(self, operand: Matrix, first: Value, count: Value) -> None:
        """Copy to the stack some rows of `q` or `k`."""
        f, pitch, width = self.f, self.plan.head_pitch, self.site.head_size
        if self.plan.pack == 1:
            for row in f.range(0, count):
                copy_rows(f, operand.row(first + row), 0, self.staged + row * pitch, 0, 1, width)
            return
        for row in f.range(0, count):
            for start, mask in f.vectors(width, 2 * f.lanes):
                self.staged.store(row * pitch + start // 2, operand.row(first + row).pairs(start, mask))

    def _stage_values(self, v: Matrix, first: Value, count: Value) -> None:
        """Copy rows of `v` to the stack. Where they are packed, each even row also holds the next."""
        f, pitch, width = self.f, self.plan.value_pitch, self.site.value_size
        if self.plan.pack == 1:
            for row in f.range(0, count):
                copy_rows(f, v.row(first + row), 0, self.staged + row * pitch, 0, 1, width)
            return
        for row in f.range(0, count, 2):
            even, odd = v.row(first + row), v.row(first + at_most(row + 1, count - 1))
            for start, mask in f.vectors(width):
                second = where(f.every_lane(row + 1 < count), odd.load(start, mask), 0)
                self.staged.store(row * pitch + start, paired(even.load(start, mask), second))

    def _stage_coded_keys(self, k: Rows, first: Value, count: Value) -> None:
        f, plan = self.f, self.plan
        for row in f.range(0, count):
            read = _dequantized(k, first + row, plan.pack * f.lanes)
            for start, mask in f.vectors(self.site.head_size, plan.pack * f.lanes):
                words = read(start, mask)
                if plan.pack == 2:
                    even, odd = (shuffle(words, words, range(side, 2 * f.lanes, 2)) for side in (0, 1))
                    words = paired(even, odd, 0x8000)
                self.staged.store(row * plan.head_pitch + start // plan.pack, words)

    def _stage_coded_values(self, v: Rows, first: Value, count: Value) -> None:
        f, plan = self.f, self.plan
        for row in f.range(0, count, plan.pack):
            reads = [_dequantized(v, first + at_most(row + n, count - 1), f.lanes) for n in range(plan.pack)]
            for start, mask in f.vectors(self.site.value_size):
                words = reads[0](start, mask)
                if plan.pack == 2:
                    words = paired(words, where(f.every_lane(row + 1 < count), reads[1](start, mask), 0), 0x8000)
                self.staged.store(row * plan.value_pitch + start, words)

    def _read_mask(self, first: Value, count: Value) -> Value:
        """Read the mask into `key_mask` if all queries share it, and otherwise into `scores`.

        Returns whether any key has weight.
        """
        f, plan, seen = self.f, self.plan, [self.f.splat(-math.inf < self.site.fill < 0)]

        def read(query: Index, target: Buffer) -> None:
            self.head.read_mask(query, first, count, target)
            for key, mask in f.vectors(count, carry=seen):
                hidden = target.load(key).equals(-math.inf)
                seen[0] = where(hidden if mask is None else hidden | ~mask, seen[0], 1)

        if self.key_mask:
            read(0, self.key_mask)
        for lane in () if self.key_mask else f.range(0, self.height, f.lanes, carry=seen):
            for row in f.range(0, at_most(self.height - lane, f.lanes), carry=seen):
                read(self.top + lane + row, self.staged + row * plan.keys)
            for key in f.range(0, count, f.lanes):
                transpose(f, self.staged + key, plan.keys, self.scores.row(key) + lane, plan.queries)
        return seen[0].sum() > 0

    def _score(self, first: Value, count: Value) -> None:
        """Compute a block's scores, scaled and masked.

        The last tile may score keys past `count`, which the later steps do not read.
        """
        f, plan = self.f, self.plan
        for k, _ in self.head.stored():
            if k.scales:
                self._stage_coded_keys(k, first, count)
            else:
                self._stage(k.elements, first, count)
        for lane in self._tiles():
            for key in f.range(0, count, plan.tile_rows):
                sums = [f.splat(0)] * (plan.tile_rows * len(self.offsets))
                for column in f.range(0, self.words, carry=sums):
                    keys = self.staged + (key * plan.head_pitch + column)
                    queries = [self.queries.row(column).load(lane + offset) for offset in self.offsets]
                    words = (keys[row * plan.head_pitch] for row in range(plan.tile_rows))
                    add_outer_product(sums, words, queries, self.multiply)
                for row, query, total in self._cells(key, lane, sums):
                    scores = self.scores.row(row)
                    if self.head.mask:
                        added = self.key_mask[row] if self.key_mask else scores.load(query)
                        scores.store(query, self.head.masked(total, f.value(added, total.type)))
                    else:
                        scores.store(query, self.head.scaled(total))

    def _weigh(self, first: Value, count: Value) -> None:
        """The online softmax: turn scores into weights, relative to each query's largest score so far."""
        f, site, lanes, pack = self.f, self.site, self.plan.tile_queries, self.plan.pack
        for lane in self._tiles():
            scores = Matrix(self.scores.start.by(lanes) + lane, self.scores.pitch)
            own = self.top + self.head.lead + lane - first  # the first query's key, in this block
            if self.head.bias:
                for key in f.range(0, count):
                    scores.row(key).store(0, scores.row(key).load() + self.head.bias_at(f.positions(own - key, lanes)))
            if site.causal:
                for key in f.range(at_least(self.head.past_ends(first + own) - first, 0), count):
                    hidden = f.positions(own, lanes) < key.cast("index_cast", "i32")
                    scores.row(key).store(0, where(hidden, -math.inf, scores.row(key).load()))
            if site.window:
                for key in f.range(0, at_most(at_least(own + lanes - site.window, 0), count)):
                    seen = f.positions(own - site.window, lanes) < key.cast("index_cast", "i32")
                    scores.row(key).store(0, where(seen, scores.row(key).load(), -math.inf))
            before = self.maxima.by(lanes).load(lane)
            maximum, total = [before], [f.splat(0, lanes)]
            for key in f.range(0, count, carry=maximum):
                maximum[0] = at_least(maximum[0], scores.row(key).load())
            if pack == 2:
                with f.when((count % 2).equals(1)):
                    scores.row(count).store(0, f.splat(-math.inf, lanes))
            for key in f.range(0, count, pack, carry=total):
                weights = [exp_below(scores.row(key + n).load(), maximum[0]) for n in range(pack)]
                for n, weight in enumerate(weights):
                    for k, v in self.head.stored():
                        self._prefetch(v.elements, first + key + n, site.value_size)
                        self._prefetch(k.elements, first + count + key + n, site.head_size)
                    total[0] += weight
                scores.row(key).store(0, weights[0] if pack == 1 else paired(weights[0], weights[1], 0x8000))
            decay = exp_below(before, maximum[0])
            self.decays.store(lane, decay)
            self.maxima.store(lane, maximum[0])
            self.totals.store(lane, fma(self.totals.by(lanes).load(lane), decay, total[0]))

    def _accumulate(self, first: Value, count: Value) -> None:
        f, plan = self.f, self.plan
        for _, v in self.head.stored():
            if v.scales:
                self._stage_coded_values(v, first, count)
            else:
                self._stage_values(v.elements, first, count)
        for lane in self._tiles():
            for column in f.range(0, self.site.value_size, plan.tile_rows):
                sums = [f.splat(0)] * (plan.tile_rows * len(self.offsets))
                for key in f.range(0, count, plan.pack, carry=sums):
                    values = self.staged + (key * plan.value_pitch + column)
                    weights = [self.scores.row(key).load(lane + offset) for offset in self.offsets]
                    add_outer_product(sums, (values[row] for row in range(plan.tile_rows)), weights, self.multiply)
                for row, query, total in self._cells(column, lane, sums):
                    results = self.results.row(row)
                    results.store(query, fma(results.load(query), self.decays.load(query), total))

    def _finish(self) -> None:
        f, site, plan = self.f, self.site, self.plan
        for lane, rows in self._groups():
            self.totals.store(lane, self.head.normaliser(self.totals.load(lane), self.maxima.load(lane)))
            for column in f.range(0, site.value_size, f.lanes):
                transpose(f, self.results.row(column) + lane, plan.queries, self.staged + column, plan.value_pitch)
            for row in f.range(0, rows):
                factor = self.totals[lane + row]
                for start, mask in f.vectors(site.value_size):
                    result = self.staged.load(row * plan.value_pitch + start) * factor
                    self.head.out.row(self.top + lane + row).store(start, result, mask)

    def _prefetch(self, operand: Matrix, row: Value, width: int) -> None:
        """Prefetch a row. Rows are usually too far apart for the processor to see the pattern."""
        for column in range(0, width, CACHE_LINE // BYTES[operand.start.dtype]):
            operand.row(row).prefetch(column)

    def _groups(self) -> Iterator[tuple[Value, Value]]:
        """A loop over the queries, a vector at a time: the first of them, and how many."""
        for lane in self.f.range(0, self.height, self.f.lanes):
            yield lane, at_most(self.height - lane, self.f.lanes)

    def _tiles(self) -> Iterator[Value]:
        return self.f.range(0, self.height, self.plan.tile_queries)

    def _cells(self, row: Value, lane: Value, sums: list[Value]) -> Iterator[tuple[Value, Value, Value]]:
        """Each of a tile's sums, after its row and its first query."""
        for cell, total in enumerate(sums):
            down, across = divmod(cell, len(self.offsets))
            yield row + down, lane + self.offsets[across], total
