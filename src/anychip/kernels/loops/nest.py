"""A loop nest: the stores that a fused kernel makes, with an expression for each one's value.

Every float is computed in f32, and "round" gives it the precision of a narrower type. Integers wrap in their own width.
No product is contracted into a sum, so an expression has the same value in every kernel that computes it.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

from anychip.core.dtypes import FLOATS, NUMPY
from anychip.core.shapes import Dim, product
from anychip.kernels.loops.indices import ONE, ZERO, Division, Estimate, Index, Lookup, Loop

Combiner = Literal["sum", "product", "max", "min"]
Guard: TypeAlias = tuple[Index, bool]  # an index, and whether it must be at least zero or else negative
COMBINING = {"sum": "add", "product": "mul", "max": "maximum", "min": "minimum"}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# The instructions that an op takes, roughly. The others take one.
WORK = {"div": 4, "sqrt": 4, "rsqrt": 8, **dict.fromkeys(("exp", "log", "log2", "sigmoid", "silu"), 12)}
WORK |= dict.fromkeys(("tanh", "erf", "gelu"), 20)


_INTERNED: "WeakValueDictionary[Hashable, Any]" = WeakValueDictionary()


class _Interned(type):
    """Makes equal expressions one object, so that comparing and hashing them never walks their operands."""

    def __call__(cls, *fields: Any) -> Any:
        key = cls, *(repr(each) if isinstance(each, float) else each for each in fields)  # 0.0 is not -0.0
        return _INTERNED.setdefault(key, super().__call__(*fields))


@dataclass(frozen=True, eq=False, repr=False)
class Expr(metaclass=_Interned):
    """One element's value. It is safe to compute wherever its loops are running."""

    dtype: str

    @property
    def operands(self) -> tuple["Expr", ...]:
        return ()

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()

    @cached_property
    def loops(self) -> frozenset[Loop]:
        """The loops that it varies with."""
        return frozenset().union(*(each.loops for each in self.operands), *(each.loops for each in self.indices))


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    """A number."""

    value: float


@dataclass(frozen=True, eq=False)
class Position(Expr):
    """An index, as an i64."""

    index: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """An element of an input. Where a guard fails, no memory is read and the value is any."""

    buffer: int
    index: Index
    guards: tuple[Guard, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index, *(index for index, _ in self.guards))


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    """An elementwise op. A float op whose `dtype` has 16 bits is about to be rounded, so it may be less exact."""

    op: str
    arguments: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False, repr=False)
class Choice(Expr):
    """`below` where the index is negative, and otherwise `above`."""

    index: Index
    below: Expr
    above: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.below, self.above

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True)
class Span:
    """Nested loops, outermost first. The first also ends at `limit`, which depends only on the nest's rows."""

    loops: tuple[Loop, ...] = ()
    limit: Index | None = None

    @property
    def count(self) -> Dim:
        return product(loop.extent for loop in self.loops)


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(Expr):
    """`value` combined over a span. A maximum or a minimum keeps NaN."""

    combiner: Combiner
    span: Span
    value: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.span.limit,) if self.span.limit else ()

    @cached_property
    def loops(self) -> frozenset[Loop]:
        return self.value.loops.union(*(each.loops for each in self.indices)) - {*self.span.loops}

    @property
    def neutral(self) -> float:
        if self.combiner in ("sum", "product"):
            return int(self.combiner == "product")
        if self.dtype in FLOATS:
            return -math.inf if self.combiner == "max" else math.inf
        half = 1 << (8 * NUMPY[self.dtype].itemsize - 1)
        return -half if self.combiner == "max" else half - 1


@dataclass(frozen=True, eq=False)
class Store:
    """A write of one of the results. It reaches each element exactly once. Two results may get equal values."""

    dtype: str
    index: Index
    value: Expr

    @property
    def unrounded(self) -> Expr:
        """Its value, without a rounding that storing does anyway."""
        value = self.value
        return (
            value.arguments[0]
            if isinstance(value, Apply) and (value.op, value.dtype) == ("round", self.dtype)
            else value
        )


@dataclass(frozen=True)
class LoopNest:
    """A fused kernel. For each turn of its `rows`, it computes the reductions, and then stores along the `columns`.

    A nest without reductions has no columns. A store that does not vary with the columns is made once for the row.
    """

    inputs: tuple[str, ...]  # their element types
    rows: Span
    columns: Span
    stores: tuple[Store, ...]  # one for each result
    estimate: Estimate

    @cached_property
    def expressions(self) -> list[Expr]:
        return walk(store.value for store in self.stores)

    @cached_property
    def reductions(self) -> list[Reduction]:
        return [each for each in self.expressions if isinstance(each, Reduction)]

    @cached_property
    def loads(self) -> list[Load]:
        return [each for each in self.expressions if isinstance(each, Load)]

    @cached_property
    def indices(self) -> list[Index]:
        whole = [*(store.index for store in self.stores), *(x for each in self.expressions for x in each.indices)]
        return [part for index in dict.fromkeys(whole) for part in index.parts()]

    @property
    def column_stores(self) -> list[Store]:
        return [store for store in self.stores if not store.index.loops.isdisjoint(self.columns.loops)]

    @property
    def row_stores(self) -> list[Store]:
        return [store for store in self.stores if store.index.loops.isdisjoint(self.columns.loops)]

    @property
    def spans(self) -> list[Span]:
        """Those that a row runs through."""
        return [*dict.fromkeys([*(each.span for each in self.reductions), *[self.columns] * bool(self.columns.loops)])]

    @property
    def work(self) -> int:
        return sum(map(work_of, self.expressions))

    def visits(self, loops: Iterable[Loop]) -> int:
        return math.prod(self.estimate(loop.extent) for loop in loops)

    @cached_property
    def largest_loads(self) -> list[Load]:
        """Those that reach the most elements, or nearly."""
        most = max((self.visits(load.index.loops) for load in self.loads), default=0)
        return [load for load in self.loads if 2 * self.visits(load.index.loops) > most]

    def reads_along(self, loop: Loop) -> int:
        """How many of the largest loads step through memory with `loop`."""
        return sum(load.index.stride(loop) == ONE for load in self.largest_loads)

    @cached_property
    def across(self) -> bool:
        """Whether neighbouring rows lie side by side in memory, so that each lane should reduce a row of its own."""
        along = sum(self.reads_along(span.loops[-1]) for span in self.spans)
        return bool(self.reductions and self.rows.loops) and self.reads_along(self.rows.loops[-1]) > along

    @cached_property
    def crossing(self) -> Loop | None:
        """In a nest that transposes, the loop along which its input is contiguous."""
        *outer, inner = self.rows.loops or (None,)
        if self.reductions or inner is None:
            return None
        crossed = [load.index for load in self.largest_loads if load.index.stride(inner) not in _NOT_CROSSED]
        return next((loop for loop in outer[::-1] if any(x.stride(loop) == ONE for x in crossed)), None)


_NOT_CROSSED = (ZERO, ONE, None)  # strides


def work_of(expr: Expr) -> int:
    return WORK.get(expr.op, 1) if isinstance(expr, Apply) else 1


def read_by(expr: Expr) -> Iterator[Expr]:
    yield from expr.operands
    for part in (part for index in expr.indices for part in index.parts()):
        yield from (atom.value for atom in part.atoms if isinstance(atom, Lookup))


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression, each after those that it reads."""
    found: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in found:
            for operand in read_by(expr):
                visit(operand)
            found[expr] = None

    for root in roots:
        visit(root)
    return list(found)


def substituted(nest: LoopNest, loops: Mapping[Loop, Index], respan: Callable[[Span], Span]) -> LoopNest:
    """The nest with other indices for some loops, and other spans."""
    copies: dict[Expr, Expr] = {}

    def atom(old: Loop | Lookup) -> Index:
        return (
            loops.get(old, Index.of(old)) if isinstance(old, Loop) else Index.of(Lookup(copies[old.value], old.extent))
        )

    def span(old: Span) -> Span:
        return Span(respan(old).loops, old.limit and respan(old).limit.mapped(atom))  # type: ignore[union-attr]

    for old in nest.expressions:
        new, operands = old, [copies[operand] for operand in old.operands]
        if isinstance(old, Position):
            new = Position(old.dtype, old.index.mapped(atom))
        elif isinstance(old, Load):
            guards = tuple((index.mapped(atom), side) for index, side in old.guards)
            new = Load(old.dtype, old.buffer, old.index.mapped(atom), guards)
        elif isinstance(old, Apply):
            new = Apply(old.dtype, old.op, tuple(operands))
        elif isinstance(old, Choice):
            new = Choice(old.dtype, old.index.mapped(atom), *operands)
        elif isinstance(old, Reduction):
            new = Reduction(old.dtype, old.combiner, span(old.span), *operands)
        copies[old] = new
    stores = tuple(Store(each.dtype, each.index.mapped(atom), copies[each.value]) for each in nest.stores)
    return LoopNest(nest.inputs, span(nest.rows), span(nest.columns), stores, nest.estimate)


def size_arguments(nest: LoopNest) -> dict[str, str]:
    """The kernel's argument for each dynamic size that it uses. Equal nests number them alike."""
    extents = [loop.extent for span in (nest.rows, *nest.spans) for loop in span.loops]
    extents += [atom.divisor for index in nest.indices for atom in index.atoms if isinstance(atom, Division)]
    indices = [*map(Index.of, extents), *nest.indices]
    used = dict.fromkeys(name for index in indices for _, names in index.terms for name in names)
    return {name: f"size{n}" for n, name in enumerate(used)}


def describe(nest: LoopNest) -> str:
    """Its kind of work, as a word for its name."""
    if nest.reductions:
        return "rows" if nest.columns.loops else "reduction"
    if any(isinstance(atom, Lookup) for index in nest.indices for atom in index.atoms):
        return "gather"
    if nest.crossing:
        return "transpose"
    return "pointwise" if any(isinstance(each, Apply) for each in nest.expressions) else "copy"
