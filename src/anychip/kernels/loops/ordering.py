"""Put a nest's loops in the order of memory, and merge those that run through it as one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from anychip.core.records import replace
from anychip.kernels.loops.indices import ZERO, Estimate, Index, Loop
from anychip.kernels.loops.nest import LoopNest, Span, substituted


def by_stride(loops: Sequence[Loop], indices: Iterable[Index], estimate: Estimate) -> list[Loop]:
    """The loops, with the longest stride first. The first index that has the most of them decides.

    The loops that it lacks keep their places.
    """
    index = max(indices, key=lambda each: len(each.loops & {*loops}), default=ZERO)

    def stride(loop: Loop) -> int:
        return min(abs(index.coefficient(atom).typical(estimate)) for atom in index.atoms if loop in atom.loops)

    known = iter(sorted((loop for loop in loops if loop in index.loops), key=stride, reverse=True))
    return [next(known) if loop in index.loops else loop for loop in loops]


def in_memory_order(nest: LoopNest) -> LoopNest:
    """Stores decide the order, except that reductions and their rows follow what they read."""
    read, written = [load.index for load in nest.largest_loads], [store.index for store in nest.stores]

    def ordered(span: Span) -> Span:
        stored = span is nest.columns or not nest.reductions
        fixed = int(span.limit is not None)
        others = by_stride(span.loops[fixed:], written if stored else read + written, nest.estimate)
        return replace(span, loops=(*span.loops[:fixed], *others))

    return substituted(nest, {}, ordered)


def simplified(nest: LoopNest) -> LoopNest:
    """Merge neighbouring loops, and give spans of one shape the same loops, so that they share what they compute."""
    while pair := next(_mergeable(nest), None):
        nest = _merged(nest, *pair)
    firsts: dict[object, Span] = {}
    same = {span: firsts.setdefault((span.limit, *(x.extent for x in span.loops)), span) for span in nest.spans}
    loops = {old: Index.of(new) for span in same for old, new in zip(span.loops, same[span].loops, strict=True)}
    return substituted(nest, loops, lambda span: same.get(span, span))


def _mergeable(nest: LoopNest) -> Iterator[tuple[Loop, Loop]]:
    for span in (nest.rows, *nest.spans):
        for outer, inner in pairwise(span.loops):
            if all(x.coefficient(outer) == x.coefficient(inner) * inner.extent for x in nest.indices):
                yield outer, inner


def _merged(nest: LoopNest, outer: Loop, inner: Loop) -> LoopNest:
    both = Loop((*outer.name, "merged"), outer.extent * inner.extent)

    def respan(span: Span) -> Span:
        limit = span.limit * inner.extent if span.limit and span.loops[0] == outer else span.limit
        return Span(tuple(both if loop == outer else loop for loop in span.loops if loop != inner), limit)

    return substituted(nest, {outer: ZERO, inner: Index.of(both)}, respan)
