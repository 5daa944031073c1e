"""A fused loop nest as a CPU kernel: its tasks, its loops, its reductions and its transposes."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from anychip.core.dtypes import FLOATS
from anychip.core.shapes import Dim, Product, parts, product, value_of
from anychip.core.sizes import ceil_div, round_up
from anychip.core.target import VectorUnit
from anychip.kernels.dsl import kahan, pointwise
from anychip.kernels.dsl.buffers import Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import transposed
from anychip.kernels.dsl.values import Index as Scalar
from anychip.kernels.dsl.values import Type, Value, at_most
from anychip.kernels.launch import Launch, Sizes
from anychip.kernels.loops.generators import Generator
from anychip.kernels.loops.indices import ONE, Index, Loop
from anychip.kernels.loops.nest import (
    COMBINING,
    Choice,
    Expr,
    Load,
    LoopNest,
    Reduction,
    Span,
    describe,
    size_arguments,
)
from anychip.kernels.loops.reuse import reused
from anychip.kernels.vector.nest_values import NestValues, Scope, is_short_step

_TASK = 16384  # elements, enough work to be worth handing to a thread
_CHAIN = 32  # additions between two carries
_SHORT = 8  # turns of a loop that leaves most lanes idle
_KEPT, _MAX_KEPT = 8192, 4  # elements of a row whose values wait on the stack, and such values


def generate(nest: LoopNest, unit: VectorUnit) -> Launch:
    names = size_arguments(nest)
    f = Function(unit, {argument: Product(1, (name,)) for name, argument in names.items()})
    for argument in names.values():  # the grid needs them all
        f.size(argument)
    writer = _Writer(f, nest, names)
    writer.write()

    def tasks(sizes: Sizes) -> tuple[Any, Any]:
        known = {name: sizes[argument] for name, argument in names.items()}
        return writer.tasks(partial(value_of, sizes=known)), 1

    return f.launch(f"vector.fused_{describe(nest)}", f"{writer.lanes} lanes", tasks)


def _unrolled(nest: LoopNest) -> tuple[Loop, ...]:
    """The innermost loops, if they are too short to fill the lanes. Their results are interleaved in registers."""
    loops = () if nest.reductions else nest.rows.loops
    first = next((n for n in range(len(loops), 1, -1) if nest.estimate(loops[n - 1].extent) >= _SHORT), 1)
    tail, count = loops[first:], product(loop.extent for loop in loops[first:])
    if not tail or not isinstance(count, int) or count > _SHORT or nest.estimate(loops[first - 1].extent) < _SHORT:
        return ()
    steps = [Index.of(product(loop.extent for loop in loops[n:])) for n in range(first, len(loops) + 1)]
    return tail if all([x.index.stride(loop) for loop in loops[first - 1 :]] == steps for x in nest.stores) else ()


def _vector_loop(nest: LoopNest, unrolled: Sequence[Loop]) -> Loop | None:
    """The loop of the rows that runs across the lanes, if one does."""
    return nest.rows.loops[-1 - len(unrolled)] if nest.rows.loops and (nest.across or not nest.reductions) else None


def _lanes(nest: LoopNest, across: Loop | None, unit: VectorUnit) -> int:
    """A reduction takes several registers at once, to hide the latency of its additions."""
    loops = [across] if across else [span.loops[-1] for span in nest.spans]
    if nest.crossing:
        return unit.lanes
    longest = max((nest.estimate(loop.extent) for loop in loops), default=1)
    has_choices = any(isinstance(each, Choice) for each in nest.expressions)
    widest = unit.lanes * (1 if not nest.reductions or has_choices else 4 if nest.work < 32 else 2)
    while widest > unit.lanes and longest % widest and longest < 4 * widest:
        widest //= 2
    return min(widest, max(1 << (longest - 1).bit_length(), 2))


class _Writer:
    """A task has some turns of the outer loops, and a piece of the loop across the lanes."""

    def __init__(self, f: Function, nest: LoopNest, names: dict[str, str]):
        self._f, self._nest, self._unrolled = f, nest, _unrolled(nest)
        self._across = _vector_loop(nest, self._unrolled)
        self.lanes = _lanes(nest, self._across, f.unit)
        self._values = NestValues(f, nest, self.lanes, names)
        self._staged = [load for load in nest.loads if self._is_staged(load)]
        self._crossing = nest.crossing if self._staged else None
        self._outer = [loop for loop in nest.rows.loops if loop not in (self._across, self._crossing, *self._unrolled)]
        self._depth: list[Dim] = [span.count for span in nest.spans] or [self.lanes if self._crossing else 1]
        self._depth = [Span(self._unrolled).count] if self._unrolled else self._depth
        self._kept: dict[Expr, Buffer] = {}
        self._piece = max(_TASK // sum(map(nest.estimate, self._depth)) // self.lanes, 1) * self.lanes

    def _is_staged(self, load: Load) -> bool:
        """Whether it is read a square at a time, and transposed."""
        if not (self._nest.crossing and self._across) or self._unrolled or load.guards or load.dtype not in FLOATS:
            return False
        step = load.index.stride(self._across)
        return load.index.stride(self._nest.crossing) == ONE and step is not None and not is_short_step(step)

    def _division(self, size: Callable[[Dim], Any]) -> tuple[Any, Any, Any]:
        """The turns of the outer loops, those of one task, and the pieces."""
        turns = size(product(loop.extent for loop in self._outer))
        turns = turns * ceil_div(size(self._crossing.extent), self.lanes) if self._crossing else turns
        width = size(self._across.extent) if self._across else 1
        elements = sum(map(size, self._depth)) * width
        return turns, _TASK // (elements + 1) + 1, ceil_div(width, self._piece)

    def tasks(self, size: Callable[[Dim], Any]) -> Any:
        turns, each, pieces = self._division(size)
        return (turns + each - 1) // each * pieces

    def write(self) -> None:
        f, values = self._f, self._values
        with f.task() as (number, _), values.apart(), values.inside(Scope(fact=(Index(), True))), values.apart():
            turns, each, pieces = self._division(values.size)
            first, start = number // pieces * each, number % pieces * self._piece
            for turn in f.range(first, at_most(first + each, turns)):
                band: Scalar = 0
                if self._crossing:
                    bands = ceil_div(values.size(self._crossing.extent), self.lanes)
                    turn, band = turn // bands, turn % bands * self.lanes
                with values.inside(Scope(self._counters(self._outer, turn))):
                    if not self._across:
                        self._row()
                        continue
                    extent = values.size(self._across.extent)
                    whole = isinstance(extent, int) and extent <= self._piece
                    low, high = (0, extent) if whole else (start, at_most(start + self._piece, extent))
                    self._loop(self._across, low, high, True, [], partial(self._square, band))

    def _counters(self, loops: Sequence[Loop], position: Value) -> dict[Loop, Scalar]:
        counters: dict[Loop, Scalar] = {}
        for loop in loops[:0:-1]:
            extent = self._values.size(loop.extent)
            position, counters[loop] = position // extent, position % extent
        return counters | dict.fromkeys(loops[:1], position)

    def _loop(
        self,
        loop: Loop,
        start: Scalar,
        end: Scalar,
        across: bool,
        carried: list[Value],
        body: Callable[[list[Value]], object],
        exact: bool | None = None,
    ) -> None:
        """`body` may assign to the items of `carried`. An `exact` loop has only whole vectors."""
        f, values = self._f, self._values
        exact = parts(loop.extent)[0] % self.lanes == 0 if exact is None else exact
        count = end - start
        with values.apart():
            steps = f.vectors(count, self.lanes, carried, exact) if across else f.range(0, count, 1, carried)
            for step in steps:
                place, mask = step if isinstance(step, tuple) else (step, None)
                with values.inside(Scope({loop: place + start}, loop if across else None, mask)):
                    body(carried)

    def _square(self, band: Scalar, _: object) -> None:
        """The body of the loop across the lanes."""
        f, values, crossing, across = self._f, self._values, self._crossing, self._across
        if not (crossing and across):
            self._interleave() if self._unrolled else self._row()
            return
        extent = f.value(values.size(crossing.extent))
        count, squares = at_most(extent - band, self.lanes), []
        mask = None if parts(crossing.extent)[0] % self.lanes == 0 else f.first_lanes(count, self.lanes)
        last = at_most(f.value(values.size(across.extent)) - 1 - values.first(Index.of(across)), self.lanes)
        for load in self._staged:
            source = values.inputs[load.buffer] + (values.first(load.index - crossing) + band)
            step = values.first(load.index.coefficient(across))
            squares.append(square := f.stack(self.lanes**2))
            whole = parts(across.extent)[0] % self.lanes == 0
            rows = [source.load((n if whole else at_most(last, n)) * step, mask) for n in range(self.lanes)]
            for n, row in enumerate(transposed(rows)):
                square.store(n * self.lanes, row)

        def line(_: object) -> None:
            for load, square in zip(self._staged, squares, strict=True):
                values.remember(load, square.load((values.first(Index.of(crossing)) - band) * self.lanes))
            self._row()

        self._loop(crossing, band, count + band, False, [], line)

    def _interleave(self) -> None:
        values, turns = self._values, []
        for counters in itertools.product(*(range(self._nest.estimate(loop.extent)) for loop in self._unrolled)):
            with values.inside(Scope(dict(zip(self._unrolled, counters, strict=True)))):
                turns.append([values.stored(store) for store in self._nest.stores])
        with values.inside(Scope(dict.fromkeys(self._unrolled, 0))):
            for store, parts_of_it in zip(self._nest.stores, zip(*turns, strict=True), strict=True):
                values.store_interleaved(store, parts_of_it)

    def _row(self) -> None:
        nest, values = self._nest, self._values
        self._kept.clear()
        for reduction, keeping in zip(nest.reductions, reused(nest, 0 if self._across else _KEPT), strict=True):
            values.remember(reduction, self._reduce(reduction, keeping))
        for store in nest.row_stores:
            values.store(store)
        if wide := nest.column_stores:

            def step(_: object) -> None:
                self._recall(nest.columns)
                for store in wide:
                    values.store(store)

            self._span(nest.columns, 0, [], step)

    def _recall(self, span: Span) -> None:
        loop = span.loops[0]
        for expr, buffer in self._kept.items():
            if loop in expr.loops:
                self._values.recall(expr, buffer.load(self._values.first(Index.of(loop))))

    def _reduce(self, reduction: Reduction, keeping: Sequence[Expr]) -> Value:
        f, values, combine = self._f, self._values, pointwise.OPS[COMBINING[reduction.combiner]]
        kind = Type(pointwise.held_as(reduction.dtype), self.lanes)
        neutral, count = f.constant(reduction.neutral, kind), reduction.span.count
        is_short = isinstance(count, int) and count <= _CHAIN * (1 if self._across else self.lanes)
        totals = [neutral] * (2 if reduction.combiner == "sum" and kind.is_float and not is_short else 1)

        room = round_up(self._nest.estimate(count), self.lanes)
        buffers = {expr: f.stack(room).by(self.lanes) for expr in keeping[: _MAX_KEPT - len(self._kept)]}

        def step(carried: list[Value]) -> None:
            self._recall(reduction.span)
            carried[-1] = combine(carried[-1], values.within(values.value(reduction.value), neutral))
            for expr, buffer in buffers.items():
                buffer.store(values.first(Index.of(reduction.span.loops[0])), values.value(expr))

        self._span(reduction.span, 0, totals, step)
        self._kept |= buffers
        total = totals[0] + totals[1] if len(totals) > 1 else totals[0]
        return total if self._across else f.value(total.fold(combine), kind)

    def _span(self, span: Span, level: int, carried: list[Value], body: Callable[[list[Value]], object]) -> None:
        """Two carried values are the high and the low part of a long sum."""
        f, values, loop = self._f, self._values, span.loops[level]
        end, exact = values.size(loop.extent), None
        if span.limit and not level:
            end, exact = at_most(f.value(values.first(span.limit)), end), False
        if level + 1 < len(span.loops):
            self._loop(loop, 0, end, False, carried, lambda inner: self._span(span, level + 1, inner, body))
            return
        across = not self._across
        if len(carried) < 2:
            self._loop(loop, 0, end, across, carried, body, exact)
            return
        run = _CHAIN * (self.lanes if across else 1)
        with values.apart():
            for start in f.range(0, end, run, carried):
                low = carried[1:]
                self._loop(loop, start, at_most(start + run, end), across, low, body, exact)
                carried[:] = kahan.carry(carried[0], low[0])


GENERATOR = Generator(generate, lambda unit: True, tasks=16, task_elements=_TASK, lanes=64, cheap=8)
