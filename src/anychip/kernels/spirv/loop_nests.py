"""A fused loop nest as a shader: its threads, its loops and its reductions."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from anychip.core.shapes import Dim, Product, parts, product, quotient, value_of
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import Spirv
from anychip.errors import RefusalError
from anychip.kernels.dsl.pointwise import held_as
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Index as Scalar
from anychip.kernels.dsl.values import Type, Value, at_most, where
from anychip.kernels.launch import MAX_EXTENT, TOO_MANY_ELEMENTS, Launch, Sizes, TripCount
from anychip.kernels.loops.generators import Generator
from anychip.kernels.loops.indices import Division, Loop
from anychip.kernels.loops.nest import COMBINING, LoopNest, Position, Reduction, Span, describe, size_arguments
from anychip.kernels.spirv.nest_values import NestValues, combine

_THREADS, _TASKS = 128, 256
_CHAIN = 32  # additions between two carries
_ABREAST = 8  # threads along a line of a transposition, so that both its reads and its writes come in long runs
_UNROLLED_WORK = 640  # instructions of a thread's elements together


def generate(nest: LoopNest, family: Spirv) -> Launch:
    names, writer = size_arguments(nest), _Reductions if nest.reductions else _Stores
    sizes: dict[str, Dim] = {argument: Product(1, (name,)) for name, argument in names.items()}
    lengths = list(dict.fromkeys(span.count for span in nest.spans if not isinstance(span.count, int)))
    counted = {f"length{n}": count for n, count in enumerate(lengths)}
    sizes |= counted | {f"extent{n}": extent for n, extent in enumerate(_extents(nest, writer.threads(nest)))}
    f = Shader(sizes, _THREADS, family.subgroup if nest.reductions else 0)
    for name in sizes:  # the host checks all that it passes
        f.size(name)
    written = writer(f, nest, names)

    def workgroups(given: Sizes) -> Any:
        known = {name: given[argument] for name, argument in names.items()}
        return ceil_div(value_of(writer.threads(nest), known), _THREADS)

    with f.workgroup(ceil_div(written.values.size(writer.threads(nest)), _THREADS)) as group:
        written.write(group)
    steps = written.steps(tuple(counted))
    return f.finish(f"fused_{describe(nest)}", written.config, workgroups, steps, results=len(nest.stores))


def _extents(nest: LoopNest, threads: Dim) -> list[Dim]:
    """The dynamic products that must fit a 32-bit index. A static one that does not is refused."""
    found = [threads, *(span.count for span in nest.spans)]
    narrow = [x for each in nest.expressions if not isinstance(each, Position) for x in each.indices]
    numerators = (atom.numerator for index in nest.indices for atom in index.atoms if isinstance(atom, Division))
    for index in (*narrow, *numerators, *(store.index for store in nest.stores)):
        for (atom, names), factor in index.terms.items():
            extent = 1 if atom is None or isinstance(atom, Division) else atom.extent
            found.append(product([abs(factor), extent, *(Product(1, (name,)) for name in names)]))
    if any(isinstance(extent, int) and extent > MAX_EXTENT for extent in found):
        raise RefusalError(f"{TOO_MANY_ELEMENTS}.\nUse smaller inputs, or leave out Vulkan and Metal.")
    dynamic = [extent for extent in dict.fromkeys(found) if not isinstance(extent, int)]
    return [x for x in dynamic if not any(other != x and quotient(other, x) for other in dynamic)]


def _enter(values: NestValues, loops: Sequence[Loop], position: Value) -> None:
    for loop in loops[:0:-1]:
        extent = values.size(loop.extent)
        values.remember(loop, position % extent)
        position = position // extent
    for loop in loops[:1]:
        values.remember(loop, position)


class _Stores:
    """A nest without reductions. A thread has four elements of a line, and in a transposition four lines."""

    def __init__(self, f: Shader, nest: LoopNest, names: dict[str, str]):
        self._f, self._nest, self._unrolled = f, nest, self.unrolled(nest)
        self.values = NestValues(f, nest, names, self._unrolled)
        self.config = f"{4 ** len(self._unrolled)} to a thread"

    @staticmethod
    def unrolled(nest: LoopNest) -> list[Loop]:
        loops = [x for x in (*nest.rows.loops[-1:], nest.crossing) if x and parts(x.extent)[0] % 4 == 0]
        return loops[: int(math.log(max(_UNROLLED_WORK / max(nest.work, 1), 1), 4))]

    @classmethod
    def threads(cls, nest: LoopNest) -> Dim:
        return nest.rows.count // (1 << 2 * len(cls.unrolled(nest)))

    def steps(self, _: tuple[str, ...]) -> TripCount:
        return TripCount(1)

    def write(self, group: Value) -> None:
        f, values, nest, position = self._f, self.values, self._nest, group * _THREADS + self._f.thread
        extents = {loop: loop.extent // (4 if loop in self._unrolled else 1) for loop in nest.rows.loops}
        order = [(loop, extents[loop]) for loop in nest.rows.loops[::-1]]
        if crossing := nest.crossing:
            (inner, extent), *others = (pair for pair in order if pair[0] != crossing)
            abreast = math.gcd(parts(extent)[0], _ABREAST)
            abreast = extent if isinstance(extent, int) and extent < _ABREAST else abreast
            order = [(inner, abreast), (crossing, extents[crossing]), (inner, extent // abreast), *others]
        with f.when(position < values.size(self.threads(nest))):
            counters: dict[Loop, Scalar] = dict.fromkeys(extents, 0)
            units: dict[Loop, Dim] = {loop: 4 if loop in self._unrolled else 1 for loop in extents}
            for number, (loop, extent) in enumerate(order, 1):
                digit = position if number == len(order) else position % values.size(extent)
                position, counters[loop] = (
                    position // values.size(extent),
                    digit * values.size(units[loop]) + counters[loop],
                )
                units[loop] = units[loop] * extent
            for loop, counter in counters.items():
                values.remember(loop, f.value(counter))
            for turn in itertools.product(range(4), repeat=len(self._unrolled)):
                with values.at(dict(zip(self._unrolled, turn, strict=True))):
                    for store in nest.stores:
                        values.store(store)


class _Reductions:
    """Some threads share a row. Past the last row they repeat it, since all of them must reach each barrier."""

    def __init__(self, f: Shader, nest: LoopNest, names: dict[str, str]):
        self._f, self._nest, self._lanes = f, nest, self.lanes(nest)
        self.values = NestValues(f, nest, names, ())
        self._apart = _THREADS // self._lanes if nest.across else 1  # threads between two that share a row
        self.config = f"{self._lanes} threads to a row"

    @staticmethod
    def lanes(nest: LoopNest) -> int:
        most = _THREADS // min(power_of_two(nest.estimate(nest.rows.count)), 32) if nest.across else _THREADS
        unknown = _THREADS * (4 if nest.estimate(nest.rows.count) < _TASKS else 1)
        longest = max(span.count if isinstance(span.count, int) else unknown for span in nest.spans)
        return min(power_of_two(ceil_div(longest, 4)), most)

    @classmethod
    def threads(cls, nest: LoopNest) -> Dim:
        return nest.rows.count * cls.lanes(nest)

    def steps(self, lengths: tuple[str, ...]) -> TripCount:
        """A run of a long sum takes two turns more than its terms."""
        spans, run = [*(each.span for each in self._nest.reductions), self._nest.columns], _CHAIN * self._lanes
        fixed = sum(ceil_div(x.count if isinstance(x.count, int) else 0, run) * (_CHAIN + 2) + 2 for x in spans)
        passes = sum(not isinstance(span.count, int) for span in spans)
        return TripCount(fixed, next(iter(lengths), None), passes * (_CHAIN + 2), run, lengths[1:])

    def write(self, group: Value) -> None:
        f, values, nest, height = self._f, self.values, self._nest, _THREADS // self._lanes
        self._lane = f.thread // height if nest.across else f.thread % self._lanes
        row, count = (
            group * height + (f.thread % height if nest.across else f.thread // self._lanes),
            values.size(nest.rows.count),
        )
        _enter(values, nest.rows.loops, at_most(row, count - 1))
        for reduction in nest.reductions:
            joining = partial(combine, COMBINING[reduction.combiner])
            values.remember(reduction, f.fold(self._own_part(reduction), joining, self._lanes, self._apart))
        with f.when(row < count):
            with f.when(self._lane.equals(0)), values.inside():
                for store in nest.row_stores:
                    values.store(store)
            for _ in self._through(nest.columns, 0, self._end(nest.columns), []) if nest.column_stores else ():
                for store in nest.column_stores:
                    values.store(store)

    def _end(self, span: Span) -> Value:
        count = self._f.value(self.values.size(span.count))
        return at_most(count, self.values.index(span.limit * Span(span.loops[1:]).count)) if span.limit else count

    def _through(self, span: Span, start: Scalar, end: Value, carried: list[Value]) -> Iterator[None]:
        turns = span.count // self._lanes if isinstance(span.count, int) and not span.count % self._lanes else 0
        if 0 < turns <= min(_CHAIN, _UNROLLED_WORK // max(self._nest.work, 1)) and not span.limit:
            positions: Iterator[Value] = (self._lane + n * self._lanes for n in range(turns))  # so the loads overlap
        else:
            positions = self._f.range(self._lane + start, end, self._lanes, carried)
        for position in positions:
            with self.values.inside():
                _enter(self.values, span.loops, position)
                yield

    def _own_part(self, reduction: Reduction) -> Value:
        f, span, op, run = self._f, reduction.span, COMBINING[reduction.combiner], _CHAIN * self._lanes
        neutral, end = f.constant(reduction.neutral, Type(held_as(reduction.dtype))), self._end(span)

        def chain(total: Value, start: Scalar, stop: Value) -> Value:
            totals = [total]
            for _ in self._through(span, start, stop, totals):
                totals[0] = combine(op, totals[0], self.values.value(reduction.value))
            return totals[0]

        if op != "add" or not neutral.type.is_float or (isinstance(span.count, int) and span.count <= run):
            return chain(neutral, 0, end)
        halves = [neutral, neutral]
        for start in f.range(0, end, run, halves):
            high, low = halves[0], chain(halves[1], start, at_most(start + run, end))
            total = combine("add", high, low)
            halves[:] = total, where(abs(total) < math.inf, combine("sub", low, combine("sub", total, high)), 0.0)
        return combine("add", *halves)


GENERATOR = Generator(generate, lambda family: True, tasks=_TASKS, task_elements=8192, lanes=32, cheap=12)
