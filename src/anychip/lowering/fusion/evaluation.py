"""Write the elements of some nodes as expressions, by inlining all that is not stored.

An evaluation may find that other nodes should be stored first, or that a loop should be split in two. It is then made
again.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from anychip.core.records import replace
from anychip.core.shapes import Dim, Shape, product, quotient
from anychip.kernels.loops.generators import Generator
from anychip.kernels.loops.indices import ZERO, Division, Estimate, Index, Lookup, Loop, flatten, is_dense, unflatten
from anychip.kernels.loops.nest import COMBINING, Apply, Choice, Constant, Expr, Guard, Load, Position, Reduction, Span
from anychip.lowering.fusion.nodes import (
    Buffer,
    Cone,
    Fill,
    Iota,
    Join,
    Node,
    Pointwise,
    Reduce,
    Reindex,
    Reshape,
    Slide,
    is_reduction,
    is_view,
)

Indices = tuple[Index, ...]
_MAX_DEPTH = 100  # nodes, one inside the other
_MAX_VISITS = 16  # places at which one node is computed
SMALL = 1 << 15  # elements of a kernel that takes less time than launching another
_SHORT_LOOP, _REPEATS = 32, 8
_SMALL_NUMBER = 1 << 31
_CHUNK = "chunk"  # in the name of a loop that may end early, and is therefore not split
_POSITION_OPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class LoopSplit(Exception):
    """A loop must become two, the inner one of this extent, for an index to need no division."""

    def __init__(self, loop: Loop, inner: Dim):
        self.loop, self.inner = loop, inner


@dataclass(frozen=True)
class _Context:
    scope: frozenset[Loop]  # the loops for each of whose turns the value is computed
    guards: tuple[Guard, ...] = ()
    within: Node | None = None  # the reduction
    depth: int = 0
    term: tuple[int, ...] = ()  # of the reductions that are written out


@dataclass(frozen=True)
class Visit:
    """One place where a node was computed."""

    indices: Indices
    value: Expr
    context: _Context


class Evaluation:
    """One attempt at a kernel for `roots`, which have one shape."""

    def __init__(self, roots: Sequence[Node], splits: Mapping[Loop, Dim], generator: Generator, estimate: Estimate):
        self._splits, self._generator, self._estimate = splits, generator, estimate
        self._known: dict[tuple[Node, Indices, tuple[Guard, ...]], Expr] = {}
        self._cone = functools.cache(Cone.of)
        self.needs: dict[Node, None] = {}  # to be stored first
        self.buffers: dict[Buffer, int] = {}
        self.visits: dict[Node, list[Visit]] = {}  # each node after those that it reads
        self.reductions: dict[Reduce, dict[Loop, int]] = {}  # with the axis that each of its loops runs along
        self.rows: frozenset[Loop] | None = None  # what the reductions vary with
        self.row_values: list[Node] = []  # those that the columns read
        self.loops: list[Loop] = []
        self.indices = tuple(
            self._counter(("result", axis), size, self.loops) for axis, size in enumerate(roots[0].shape)
        )
        self._is_small = estimate(roots[0].count) < SMALL and isinstance(roots[0].count, int)
        whole = _Context(frozenset(self.loops))
        self.results = [Visit(self.indices, self._element(root, self.indices, whole), whole) for root in roots]

    def _counter(self, name: tuple[object, ...], extent: Dim, loops: list[Loop]) -> Index:
        if extent == 1:
            return ZERO
        if (inner := self._splits.get(loop := Loop(name, extent))) is None:
            loops.append(loop)
            return Index.of(loop)
        outer = self._counter((*name, "outer"), extent // inner, loops)
        return outer * inner + self._counter((*name, "inner"), inner, loops)

    def _element(self, node: Node, indices: Sequence[Index], context: _Context) -> Expr:
        at = tuple(ZERO if size == 1 else index for size, index in zip(node.shape, indices, strict=True))
        loops = frozenset(loop for index in at for loop in index.loops)
        guards = tuple(guard for guard in context.guards if not guard[0].loops or guard[0].loops & loops)
        if (key := (node, at, guards)) not in self._known:
            scope = context.scope if is_view(node) else context.scope & loops
            inner = _Context(scope, guards, context.within, context.depth + 1, context.term)
            if node.stored:
                self._known[key] = self._load(node, at, guards)
            elif context.depth and self._should_be_stored(node, at, inner, context.scope):
                self.needs[node] = None
                self._known[key] = Constant(node.dtype, 0)
            else:
                self._known[key] = value = self._computed(node, at, inner)
                self.visits.setdefault(node, []).append(Visit(at, value, inner))
        return self._known[key]

    def _load(self, node: Node, at: Indices, guards: tuple[Guard, ...]) -> Expr:
        assert node.stored is not None
        index = _undivided(offset(at, node.shape, node.stored.order))
        guards = tuple(guard for guard in guards if not guard[0].loops or guard[0].loops & index.loops)
        return Load(node.dtype, self.buffers.setdefault(node.stored.buffer, len(self.buffers)), index, guards)

    def _should_be_stored(self, node: Node, at: Indices, context: _Context, wider: frozenset[Loop]) -> bool:
        """`wider` has the loops of the reader."""
        repeats = self._turns(wider) / self._estimate(node.count)
        is_repeated = repeats >= 2 or context.scope != wider
        if isinstance(node, Reshape) and repeats >= _REPEATS and not self._is_small:
            return self._shortens_loop(node, at)
        if is_view(node) or not node.operands:
            return False
        if context.depth > _MAX_DEPTH or len(self.visits.get(node, ())) >= _MAX_VISITS:
            return True
        earlier = [each for each in self.visits.get(node, ()) if each.indices != at]
        rereads = sum(each.context.within == context.within and each.context.term == context.term for each in earlier)
        if not (is_repeated or rereads or is_reduction(node)):
            return False
        cone = self._cone(node)
        if cone.reductions:
            if rereads or not self._joins_rows(node, at, context):
                return True
            self.row_values += [node] if is_repeated and context.within is None else []
            return False
        if cone.gathers and repeats >= _REPEATS / 2 and context.scope == wider and not self._is_small:
            return True  # such as the first axis of an enlargement, which no loop can keep for its next turns
        if rereads:
            return cone.work * (rereads + 1) > 2 * self._generator.cheap
        return cone.work > self._generator.cheap and repeats >= 2 and not self._is_small

    def _turns(self, loops: Iterable[Loop]) -> int:
        return self._estimate(product(loop.extent for loop in loops))

    def _shortens_loop(self, node: Reshape, at: Indices) -> bool:
        """Whether reading a small tensor through this reshape would split a large one's loop into short ones."""
        if node.operands[0].stored:
            return False
        inner = unflatten(flatten(at, node.shape), node.operands[0].shape)
        split = next(filter(None, map(_split_for, inner)), None)
        return split is not None and self._estimate(split.inner) < _SHORT_LOOP

    def _joins_rows(self, node: Node, at: Indices, context: _Context) -> bool:
        """Whether the node can be computed once for each row. The first such node decides what a row is."""
        position = _undivided(flatten(at, node.shape))
        loops = position.loops
        if context.guards or not is_dense(position, node.count) or not loops <= {*self.loops}:
            return False
        self.rows = loops if self.rows is None else self.rows
        return loops == self.rows

    def _computed(self, node: Node, at: Indices, context: _Context) -> Expr:
        def broadcast(operand: Node) -> Expr:
            return self._element(operand, at[len(at) - len(operand.shape) :], context)

        match node:
            case Fill():
                return node.value
            case Iota():
                return Position("i64", at[node.axis])
            case Pointwise():
                return _apply(node, [broadcast(operand) for operand in node.operands])
            case Reshape():
                return self._element(node.operands[0], _reshaped(at, node.shape, node.operands[0].shape), context)
            case Reindex():
                inner = [
                    _slid(axis, at) if isinstance(axis, Slide) else _lookup(broadcast(node.operands[axis]), size)
                    for axis, size in zip(node.axes, node.operands[0].shape, strict=True)
                ]
                return self._element(node.operands[0], inner, context)
            case Join():
                return self._joined(node, at, context)
        assert isinstance(node, Reduce)
        if node.replacement:
            return self._element(node.replacement, at, context)
        return self._unrolled(node, at, context) if node.is_unrolled else self._reduced(node, at, context)

    def _joined(self, node: Join, at: Indices, context: _Context) -> Expr:
        place, cases = at[node.axis], list[tuple[Index, Expr]]()
        past: tuple[Guard, ...] = ()
        for part, shift, end in itertools.zip_longest(node.operands, node.shifts, node.ends):
            beyond = None if end is None or place.is_under(end) else place - end
            if beyond is not None and beyond.never_negative:
                continue
            guards = (*context.guards, *past, *([] if beyond is None else [(beyond, False)]))
            inner = replace(context, guards=guards)
            value = self._element(part, (*at[: node.axis], place - shift, *at[node.axis + 1 :]), inner)
            if beyond is None:
                break
            cases.append((beyond, value))
            past = ((beyond, True),)
        for beyond, below in cases[::-1]:
            value = Choice(node.dtype, beyond, below, value)
        return value

    def _unrolled(self, node: Reduce, at: Indices, context: _Context) -> Expr:
        terms = []
        for place in itertools.product(*(range(self._estimate(extent)) for extent in node.extents)):
            chosen = dict(zip(node.axes, map(Index.of, place), strict=True))
            inner = replace(context, term=(*context.term, *place))
            terms.append(self._element(node.operands[0], [chosen.get(n, x) for n, x in enumerate(at)], inner))
        return functools.reduce(lambda x, y: Apply(node.dtype, COMBINING[node.combiner], (x, y)), terms)

    def _reduced(self, node: Reduce, at: Indices, context: _Context) -> Expr:
        self.rows = frozenset(self.loops) if self.rows is None else self.rows  # it is a root, if no reader has decided
        inner, limit, axes = list(at), None, self.reductions.setdefault(node, {})
        for axis, extent in zip(node.axes, node.extents, strict=True):
            loops: list[Loop] = []
            if node.chunk and axis == node.axes[0]:
                loops, start = [Loop((node, _CHUNK), extent)], at[axis] * extent
                inner[axis], whole = start + loops[0], node.operands[0].shape[axis]
                limit = None if quotient(whole, extent) else Index.of(whole) - start
            else:
                inner[axis] = self._counter((node, axis), extent, loops)
            axes |= dict.fromkeys(loops, axis)
        value = self._element(node.operands[0], inner, _Context(context.scope.union(axes), (), node, context.depth))
        return Reduction(node.dtype, node.combiner, Span(tuple(axes), limit), value)


def offset(indices: Sequence[Index], shape: Shape, order: Sequence[int]) -> Index:
    return flatten([indices[axis] for axis in order], [shape[axis] for axis in order])


def through_view(view: Node, at: Sequence[Index]) -> list[Index]:
    """The indices in its operand of an element of a view."""
    at = [ZERO if size == 1 else index for size, index in zip(view.shape, at, strict=True)]
    if isinstance(view, Reindex):
        return [_slid(slide, at) for slide in view.axes if isinstance(slide, Slide)]
    return _reshaped(at, view.shape, view.operands[0].shape)


def _reshaped(at: Sequence[Index], shape: Shape, other: Shape) -> list[Index]:
    """Each run of axes that has the same size on both sides is taken apart, so that the others need no arithmetic."""
    indices: list[Index] = []
    first = 0
    for end in range(1, len(shape)):
        count = product(shape[first:end])
        ends = (n for n in range(len(indices), len(other)) if product(other[len(indices) : n]) == count)
        if count != 1 and (match := next(ends, None)) is not None:
            indices += unflatten(flatten(at[first:end], shape[first:end]), other[len(indices) : match])
            first = end
    return indices + unflatten(flatten(at[first:], shape[first:]), other[len(indices) :])


def _slid(slide: Slide, at: Sequence[Index]) -> Index:
    return slide.start if slide.axis is None else at[slide.axis] * slide.step // slide.repeats + slide.start


def _lookup(value: Expr, extent: Dim) -> Index:
    index = _as_index(value)
    return Index.of(Lookup(value, extent)) if index is None else index


def _as_index(value: Expr) -> Index | None:
    if isinstance(value, Constant) and value.dtype == "i64" and abs(value.value) < _SMALL_NUMBER:
        return Index.of(int(value.value))
    return value.index if isinstance(value, Position) else None


def _apply(node: Pointwise, arguments: Sequence[Expr]) -> Expr:
    """Arithmetic on positions stays an index where it can, so that a gather by it is known to be contiguous."""
    x, y, *_ = (*map(_as_index, arguments), None)
    if node.op == "wrap":
        if x is not None and x.never_negative:
            return arguments[0]
        negative = Apply("bool", "lt", (arguments[0], Constant("i64", 0)))
        return Apply("i64", "where", (negative, Apply("i64", "add", tuple(arguments)), arguments[0]))
    if node.op in _POSITION_OPS and x is not None and y is not None and not (node.op == "mul" and x.atoms and y.atoms):
        index = _POSITION_OPS[node.op](x, y)
        if all(abs(factor) < _SMALL_NUMBER for factor in index.terms.values()):
            return Position("i64", index)
    return arguments[0] if node.op == "widen" else Apply(node.dtype, node.op, tuple(arguments))


def _split_for(index: Index) -> LoopSplit | None:
    for atom in (atom for part in index.parts() for atom in part.atoms if isinstance(atom, Division)):
        loop = atom.numerator.sole
        if isinstance(loop, Loop) and _CHUNK not in loop.name and quotient(loop.extent, atom.divisor) not in (None, 1):
            return LoopSplit(loop, atom.divisor)
    return None


def _undivided(index: Index) -> Index:
    if split := _split_for(index):
        raise split
    return index
