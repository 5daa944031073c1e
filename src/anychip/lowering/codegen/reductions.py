"""A reduction, by one thread or by a whole workgroup."""

import math
from collections.abc import Sequence
from typing import Any

from anychip.core.records import replace
from anychip.lowering.codegen.code import Code, Scalar, Scope, Size, Unsupported
from anychip.lowering.codegen.elements import Elements, is_by_product, loop_of, maps, producer, reduced_loops, segments
from anychip.lowering.codegen.sums import carry, long_sums, multiplies_matrices, pairwise

# The value that a thread starts from. Where it is `None`, using the reduction's own start again does no harm.
_COMBINERS: dict[str, int | None] = {
    **{"arith.addf": 0, "arith.addi": 0, "arith.mulf": 1, "arith.muli": 1, "arith.andi": None, "arith.ori": None},
    **{f"arith.{end}{kind}": None for end in ("max", "min") for kind in ("imumf", "numf", "si", "ui")},
}
_MAX_PER_THREAD = 8192  # steps; one thread is slow
_FEW_RESULTS = 1024
_SEGMENT = 256  # steps of a long product of matrices between two carries
_MERGED = 8  # threads' results in one step
_NESTED = frozenset({-1})  # marks what varies inside another reduction


def is_contraction(generic: Any) -> bool:
    """A matmul, a convolution or a pooling: no input is read just once."""
    inputs, _ = segments(generic)
    loops = len(generic.attributes["iterator_types"])
    whole = (
        len({loop_of(expression) for expression in axes} - {None}) == loops for axes in maps(generic)[: len(inputs)]
    )
    return bool(reduced_loops(generic)) and not any(whole)


def is_product(generic: Any) -> bool:
    """A contraction that only multiplies and adds, which IREE tiles well."""
    names = {op.operation.name for op in generic.regions[0].blocks[0].operations} - {"arith.extf", "linalg.yield"}
    return names == {"arith.mulf", "arith.addf"} and is_contraction(generic)


class _Reached(Exception):
    def __init__(self, generic: Any, loops: dict[int, Size]):
        self.generic, self.loops = generic, loops


class Reductions:
    """The generator of a dispatch's reductions."""

    def __init__(self, code: Code, threads: int):
        self._code, self._threads = code, threads
        self.elements: Elements
        self.row_axes: set[int] | None = None  # what the reductions that are worth sharing depend on, if there are any
        self._looking = False

    def __call__(self, generic: Any, loops: dict[int, Size]) -> list[Scalar]:
        if self._looking:
            raise _Reached(generic, loops)
        scope = self._code.innermost(loops.values())
        axes = frozenset(axis for index in loops.values() if isinstance(index, Scalar) for axis in index.axes)
        sizes, initial = self.sizes(generic), self._initial(generic, loops)
        combiner = self._shared_combiner(generic, list(sizes.values()))
        if combiner and not axes & _NESTED:
            self.row_axes = {*(self.row_axes or ()), *axes}
        if combiner and scope.uniform:
            return [self._together(generic, loops, sizes, initial[0], combiner, axes)]
        return self._alone(generic, scope, [loops], initial, axes)

    def first_needed(self, value: Any, indices: Sequence[Size]) -> tuple[Any, dict[int, Size]] | None:
        """The first reduction behind an element of `value`, and the indices of its parallel loops."""
        self._looking = True
        try:
            self.elements.element(value, indices)
        except _Reached as reached:
            return reached.generic, reached.loops
        finally:
            self._looking = False
        return None

    def side_by_side(self, generic: Any, scope: Scope, places: Sequence[dict[int, Size]]) -> None:
        """Compute a product at several places in one loop, which loads what they have in common once."""
        initial = [self._initial(generic, loops)[0] for loops in places]
        for loops, result in zip(places, self._alone(generic, scope, places, initial, frozenset()), strict=True):
            self.elements.remember(generic, loops, [result])

    def sizes(self, generic: Any) -> dict[int, Size]:
        return {loop: self._loop_size(generic, loop) for loop in reduced_loops(generic)}

    def _initial(self, generic: Any, loops: dict[int, Size]) -> list[Scalar]:
        inputs, outputs = segments(generic)
        return [
            self._code.constant(0, str(output.type.element_type))
            if is_by_product(generic, position)
            else self.elements.operand(generic, len(inputs) + position, loops)
            for position, output in enumerate(outputs)
        ]

    def _alone(
        self, generic: Any, scope: Scope, places: Sequence[dict[int, Size]], initial: list[Scalar], axes: frozenset[int]
    ) -> list[Scalar]:
        code, sizes, count = self._code, self.sizes(generic), len(generic.results)
        long = [first + result for first in range(0, len(initial), count) for result in long_sums(generic)]
        segment = _SEGMENT if multiplies_matrices(generic) else 1

        def nest(scope: Scope, pending: Sequence[int], at: dict[int, Size], carried: list[Scalar]) -> list[Scalar]:
            if not pending:
                each = zip(places, range(0, len(carried), count), strict=True)
                return [x for loops, n in each for x in self.elements.body(generic, loops | at, carried[n : n + count])]

            def step(counter: Scalar, values: list[Scalar]) -> list[Scalar]:
                return nest(counter.scope, pending[1:], at | {pending[0]: replace(counter, axes=_NESTED)}, values)

            return code.loop(scope, (0, sizes[pending[0]], 1), carried, step, axes)

        def carrying(scope: Scope, pending: Sequence[int], at: dict[int, Size], carried: list[Scalar]) -> list[Scalar]:
            """As `nest`, with the high part of each long sum after the results."""
            size, inner = sizes[pending[0]], [sizes[loop] for loop in pending[1:]]
            run = int(segment // max(math.prod(n if isinstance(n, int) else math.inf for n in inner), 1))

            def at_step(counter: Scalar) -> dict[int, Size]:
                return at | {pending[0]: replace(counter, axes=_NESTED)}

            def step(counter: Scalar, values: list[Scalar]) -> list[Scalar]:
                return nest(counter.scope, pending[1:], at_step(counter), values)

            def each_run(first: Scalar, values: list[Scalar]) -> list[Scalar]:
                if not run:
                    return carrying(first.scope, pending[1:], at_step(first), values)
                lows, highs = values[: len(initial)], values[len(initial) :]
                if run == 1:
                    lows = step(first, lows)
                else:
                    end = code.op("arith.minui", "index", code.add(first, run), size)
                    lows = code.loop(first.scope, (first, end, 1), lows, step, turns=run)
                for number, result in enumerate(long):
                    highs[number], lows[result] = carry(code, highs[number], lows[result])
                return lows + highs

            return code.loop(scope, (0, size, run or 1), carried, each_run, axes)

        if not long:
            return nest(scope, list(sizes), {}, initial)
        totals = carrying(scope, list(sizes), {}, initial + [code.constant(0, initial[n].type) for n in long])
        for result, high in zip(long, totals[len(initial) :], strict=True):
            totals[result] = code.op("arith.addf", high.type, high, totals[result])
        return totals[: len(initial)]

    def _loop_size(self, generic: Any, loop: int) -> Size:
        for operand, axes in zip(generic.operands, maps(generic), strict=True):
            if f"d{loop}" in axes:
                return self.elements.shape(operand)[axes.index(f"d{loop}")]
        raise Unsupported("a loop without a size")

    def _shared_combiner(self, generic: Any, sizes: list[Size]) -> str | None:
        """The op that merges partial results, if there is one and the reduction is long enough to share."""
        block = generic.regions[0].blocks[0]
        *_, last = block.operations
        total, merge = block.arguments[-1], producer(last.operands[0])
        if self._threads == 1 or len(generic.results) != 1 or merge is None or merge.name not in _COMBINERS:
            return None
        if total not in list(merge.operands) or len(list(total.uses)) != 1 or len(list(merge.result.uses)) != 1:
            return None
        steps = math.prod(size for size in sizes if isinstance(size, int))
        dynamic = not all(isinstance(size, int) for size in sizes)
        result = generic.result.type
        few = result.has_static_shape and math.prod(result.shape) <= _FEW_RESULTS
        along_rows = len(generic.attributes["iterator_types"]) - 1 in reduced_loops(generic) and not is_contraction(
            generic
        )
        worthwhile = steps > _MAX_PER_THREAD or ((dynamic or steps >= self._threads) and (few or along_rows))
        return merge.name if worthwhile else None

    def _together(
        self,
        generic: Any,
        loops: dict[int, Size],
        sizes: dict[int, Size],
        start: Scalar,
        combiner: str,
        axes: frozenset[int],
    ) -> Scalar:
        code, scope, thread = self._code, self._code.innermost(loops.values()), thread_id(self._code)

        def step(counter: Scalar, carried: list[Scalar]) -> list[Scalar]:
            indices = code.split(replace(counter, axes=_NESTED), list(sizes.values()))
            (low,) = self.elements.body(generic, loops | dict(zip(sizes, indices, strict=True)), carried[-1:])
            return [*carry(code, carried[0], low)] if long else [low]

        neutral = start if _COMBINERS[combiner] is None else code.constant(_COMBINERS[combiner] or 0, start.type)
        count = code.multiply(*sizes.values())
        code.extents += [count] if len(sizes) > 1 or isinstance(count, int) else []
        long = bool(long_sums(generic)) and not (isinstance(count, int) and count <= _MERGED * self._threads)
        parts = code.loop(scope, (thread, count, self._threads), [neutral] * (1 + long), step)
        partial = pairwise(code, combiner, parts)
        # Shared memory for narrow types needs features that not every driver has.
        narrow = {"i1": "i32", "i8": "i32", "i16": "i32", "f16": "f32", "bf16": "f32"}.get(start.type)
        widen, restore = ("arith.extf", "arith.truncf") if narrow == "f32" else ("arith.extui", "arith.trunci")
        partial = code.op(widen, narrow, partial) if narrow else partial
        memory = f"memref<{self._threads}x{partial.type}, #gpu.address_space<workgroup>>"
        shared = Scalar(code.name(), memory, code.top)
        code.top.lines.insert(0, f"{shared.name} = memref.alloc() : {memory}")
        scope.lines += [f"memref.store {partial.name}, {shared.name}[{thread.name}] : {memory}", "gpu.barrier"]

        def merge(counter: Scalar, carried: list[Scalar]) -> list[Scalar]:
            others = [code.op("memref.load", partial.type, shared, code.add(counter, n)) for n in range(_MERGED)]
            others = [code.op(restore, start.type, other) if narrow else other for other in others]
            low = code.op(combiner, start.type, carried[-1], pairwise(code, combiner, others))
            return [*carry(code, carried[0], low)] if long else [low]

        parts = code.loop(scope, (0, self._threads, _MERGED), [neutral] * long + [start], merge, axes)
        scope.lines.append("gpu.barrier")
        return pairwise(code, combiner, parts)


def thread_id(code: Code) -> Scalar:
    return code.emit("gpu.thread_id x", ["index"], [])[0]
