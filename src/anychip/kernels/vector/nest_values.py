"""A loop nest's expressions as vector code. Each is computed once, in the outermost loop that it varies with.

One loop at a time runs across the lanes. A value that does not vary with that one is the same in every lane.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from anychip.core.shapes import Dim
from anychip.kernels.dsl import pointwise
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.pointwise import held_as
from anychip.kernels.dsl.values import Index as Scalar
from anychip.kernels.dsl.values import Type, Value, at_least, shuffle, where
from anychip.kernels.loops.indices import ONE, Atom, Division, Index, Lookup, Loop
from anychip.kernels.loops.nest import Apply, Choice, Constant, Expr, Guard, Load, LoopNest, Position, Store, read_by


def is_short_step(step: Index) -> bool:
    """Whether elements so far apart are loaded as whole vectors, and not gathered."""
    return step.number in range(5)


@dataclass
class Scope:
    """The body of a loop or of a branch."""

    counters: dict[Loop, Scalar] = field(default_factory=dict)  # for the loop across the lanes, the first lane's
    across: Loop | None = None
    mask: Value | None = None  # the lanes that are within that loop's extent
    fact: Guard | None = None  # that holds in this branch
    lines: list[str] = field(default_factory=list)
    known: dict[object, Any] = field(default_factory=dict)


class NestValues:
    """The values of one kernel. `sizes` has the name of the kernel's argument for each dynamic size."""

    def __init__(self, f: Function, nest: LoopNest, lanes: int, sizes: Mapping[str, str]):
        self.f, self.lanes, self._sizes = f, lanes, sizes
        self.inputs = [f.input(f"in{n}", dtype).by(lanes) for n, dtype in enumerate(nest.inputs)]
        self._results = {store: f.result(store.dtype).by(lanes) for store in nest.stores}
        self._scopes, self._expressions = [Scope(lines=f.lines)], nest.expressions
        self._depths: dict[object, int] = {}

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Wraps the writing of a loop or a branch, so that what is hoisted out of it comes before its first line."""
        outer, self.f.lines = self.f.lines, []
        yield
        outer += self.f.lines
        self.f.lines = outer

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        scope.lines = self.f.lines
        self._scopes.append(scope)
        yield scope
        self._scopes.pop()

    def remember(self, expr: Expr, value: Value) -> None:
        """Give an expression its value in the innermost scope. Nothing that reads it is hoisted out of that."""
        self._scopes[-1].known[expr] = value
        readers = {expr}
        for each in self._expressions:
            readers |= {each} if not readers.isdisjoint(read_by(each)) else set()
        self._depths |= dict.fromkeys(readers, len(self._scopes) - 1)

    def recall(self, expr: Expr, value: Value) -> None:
        """Give its value to an expression that varies with the innermost loop."""
        self._scopes[-1].known[expr] = value

    def _once(self, key: Expr | Atom, make: Callable[[], Value]) -> Value:
        for scope in self._scopes:
            if key in scope.known:
                return scope.known[key]  # type: ignore[no-any-return]
        depth = max((n for n, scope in enumerate(self._scopes) if not key.loops.isdisjoint(scope.counters)), default=0)
        indices = [] if isinstance(key, Expr) else Index.of(key).parts()
        read = [key, *(atom.value for index in indices for atom in index.atoms if isinstance(atom, Lookup))]
        depth = max(depth, *(self._depths.get(each, 0) for each in read))
        while depth + 1 < len(self._scopes) and self._scopes[depth + 1].fact:
            depth += 1
        scopes, lines = self._scopes, self.f.lines
        self._scopes, self.f.lines = scopes[: depth + 1], scopes[depth].lines
        scopes[depth].known[key] = value = make()
        self._scopes, self.f.lines = scopes, lines
        return value

    @property
    def _vector_scope(self) -> Scope:
        return next((scope for scope in self._scopes[::-1] if scope.across), self._scopes[0])

    def _varies(self, each: Index | Atom | Expr) -> bool:
        return self._vector_scope.across in each.loops

    def size(self, dim: Dim) -> Scalar:
        return self.first(Index.of(dim))

    def first(self, index: Index) -> Scalar:
        """The index in the first lane. Its only term that varies among the lanes may be the loop's own."""
        total: Scalar = 0
        for (atom, names), factor in index.terms.items():
            factors = [*(self.f.size(self._sizes[name]) for name in names), *([self._scalar(atom)] if atom else [])]
            total = total + functools.reduce(operator.mul, factors, factor)
        return total

    def _scalar(self, atom: Atom) -> Scalar:
        if isinstance(atom, Loop):
            return next(scope.counters[atom] for scope in self._scopes[::-1] if atom in scope.counters)
        if isinstance(atom, Lookup):
            return self._once(atom, lambda: self.value(atom.value).lane(0).cast("index_cast", "index"))
        return self._once(atom, lambda: self._divided(atom, self.f.value(self.first(atom.numerator))))

    def _divided(self, atom: Division, numerator: Value) -> Value:
        divisor = self.size(atom.divisor)
        if isinstance(divisor, Value):  # a guard may hold off an empty tensor
            divisor = at_least(divisor, 1)
            divisor = divisor.cast("index_cast", "i64") if numerator.type.lanes else divisor
        return numerator % divisor if atom.remainder else numerator // divisor

    def _wide(self, scalar: Scalar) -> Value:
        number = scalar.cast("index_cast", "i64") if isinstance(scalar, Value) else scalar
        return self.f.value(number, Type("i64", self.lanes))

    def _offsets(self, index: Index) -> tuple[Scalar, Value]:
        """A part of the index that all lanes share, and the rest."""
        shared, total = index, self._wide(0)
        for atom in filter(self._varies, index.atoms):
            if isinstance(atom, Loop):
                lanes = self.f.constant(range(self.lanes), Type("i64", self.lanes))
            else:
                lanes = self._once(atom, functools.partial(self._in_lanes, atom))
                shared -= index.coefficient(atom) * Index.of(atom)
            total += lanes * self._wide(self.first(index.coefficient(atom)))
        return self.first(shared), total

    def _in_lanes(self, atom: Division | Lookup) -> Value:
        return self.value(atom.value) if isinstance(atom, Lookup) else self._divided(atom, self._each(atom.numerator))

    def _each(self, index: Index) -> Value:
        shared, offsets = self._offsets(index)
        return offsets + self._wide(shared)

    def _is_uniform(self, index: Index) -> bool:
        """Whether it has one sign in all lanes. Vectors start at multiples of their length."""
        if (loop := self._vector_scope.across) not in index.loops:
            return True
        return index.stride(loop) == ONE and all(n % self.lanes == 0 for n in (index - loop).terms.values())

    def _holds(self, guard: Guard) -> Value:
        index, side = guard
        value = self.f.value(self.first(index)) if self._is_uniform(index) else self._each(index)
        return value > -1 if side else value < 0

    def value(self, expr: Expr) -> Value:
        if isinstance(expr, Constant):
            return self.f.constant(pointwise.signed(expr), Type(held_as(expr.dtype), self.lanes))
        return self._once(expr, lambda: self._made(expr))

    def _made(self, expr: Expr) -> Value:
        if isinstance(expr, Apply):
            return pointwise.compute(expr, [self.value(each) for each in expr.arguments])
        if isinstance(expr, Position):
            return self._each(expr.index)
        if isinstance(expr, Load):
            value = self._load(expr)
            return ~value.equals(0) if expr.dtype == "bool" else value
        assert isinstance(expr, Choice), "a reduction is computed before anything reads it"
        if not self._is_uniform(expr.index):
            return where(self._holds((expr.index, False)), self.value(expr.below), self.value(expr.above))

        def branch(side: bool) -> Value:
            with self.inside(Scope(fact=(expr.index, side))):
                return self.value(expr.above if side else expr.below)

        below = self._holds((expr.index, False))
        with self.apart():
            return self.f.either(below, lambda: branch(False), lambda: branch(True))

    def _load(self, load: Load) -> Value:
        buffer, scope, facts = self.inputs[load.buffer], self._vector_scope, [each.fact for each in self._scopes]
        lanes = self.lanes if self._varies(load) else 1
        masks = [self.f.value(self._holds(guard), Type("i1", lanes)) for guard in load.guards if guard not in facts]
        masks += [scope.mask] if scope.mask is not None and self._varies(load) else []
        mask = functools.reduce(operator.and_, masks) if masks else None
        if not self._varies(load):
            place = self.first(load.index)
            scalar = buffer[place] if mask is None else buffer.by(1).load(place, mask).lane(0)
            return self.f.value(scalar, Type(scalar.type.element, self.lanes))
        step = load.index.stride(scope.across) if scope.across else None
        if step == ONE:
            return buffer.load(self.first(load.index), mask)
        if step is not None and is_short_step(step) and (count := step.number):
            mask = self.f.constant(True, Type("i1", lanes)) if mask is None else mask
            picks = [lanes if place % count else place // count for place in range(count * lanes)]
            wanted = shuffle(mask, self.f.constant(False, mask.type), picks)
            wide = buffer.by(count * lanes).load(self.first(load.index), wanted)
            return shuffle(wide, wide, range(0, count * lanes, count))
        shared, offsets = self._offsets(load.index)
        return (buffer + shared).gather(offsets, mask)

    def stored(self, store: Store) -> Value:
        value = self.value(store.unrounded)
        return value.cast("extui", "i8") if store.dtype == "bool" else value

    def store_interleaved(self, store: Store, parts: Sequence[Value]) -> None:
        """Lane by lane, an element of each part."""
        whole, mask, places = parts[0], self._vector_scope.mask, range(len(parts) * self.lanes)
        for part in parts[1:]:
            whole = shuffle(whole, part, range(whole.type.lanes + self.lanes))
        whole = shuffle(whole, whole, [n % len(parts) * self.lanes + n // len(parts) for n in places])
        mask = None if mask is None else shuffle(mask, mask, [n // len(parts) for n in places])
        self._results[store].store(self.first(store.index), whole, mask)

    def store(self, store: Store) -> None:
        value, scope, buffer = self.stored(store), self._vector_scope, self._results[store]
        if not scope.across or not self._varies(store.index):
            buffer.store(self.first(store.index), value.lane(0))
        elif store.index.stride(scope.across) == ONE:
            buffer.store(self.first(store.index), value, scope.mask)
        else:
            shared, offsets = self._offsets(store.index)
            (buffer + shared).scatter(offsets, value, scope.mask)

    def within(self, value: Value, neutral: Value) -> Value:
        """`value`, with `neutral` in the lanes past the end."""
        mask = self._scopes[-1].mask
        return value if mask is None else where(mask, value, neutral)
