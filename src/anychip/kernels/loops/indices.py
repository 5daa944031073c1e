"""Index arithmetic: sums of loop counters, each times a product of sizes, with division where a reshape needs it.

Sizes are never negative. Generated code divides without a sign, so a numerator may be negative only where a guard keeps
the result from being used.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from anychip.core.shapes import Dim, Product, make_dim, parts, product, quotient


@dataclass(frozen=True)
class Loop:
    """A loop's counter, which runs from zero up to `extent`."""

    name: tuple[Hashable, ...]
    extent: Dim

    @property
    def loops(self) -> frozenset["Loop"]:
        return frozenset({self})


@dataclass(frozen=True)
class Division:
    """A quotient or a remainder."""

    numerator: "Index"
    divisor: Dim
    remainder: bool

    @property
    def loops(self) -> frozenset[Loop]:
        return self.numerator.loops


@dataclass(frozen=True)
class Lookup:
    """An index that is computed from data. `value` is an `Expr`, which is under `extent` wherever it is used."""

    value: Any
    extent: Dim

    @property
    def loops(self) -> frozenset[Loop]:
        loops: frozenset[Loop] = self.value.loops
        return loops


Atom: TypeAlias = Loop | Division | Lookup
Term: TypeAlias = tuple[Atom | None, tuple[str, ...]]  # with the names of the sizes that multiply it
IndexLike: TypeAlias = "Index | Atom | Dim"
Estimate = Callable[[Dim], int]  # a typical value of a size


class Index:
    """A sum of terms, each with a whole factor. Equal sums are equal objects."""

    def __init__(self, terms: Iterable[tuple[Term, int]] = ()):
        summed: dict[Term, int] = {}
        for term, factor in terms:
            summed[term] = summed.get(term, 0) + factor
        self.terms = {term: factor for term, factor in summed.items() if factor}
        self._hash = hash(frozenset(self.terms.items()))

    @staticmethod
    def of(value: IndexLike) -> "Index":
        if isinstance(value, Index):
            return value
        if isinstance(value, int | Product):
            factor, names = parts(value)
            return Index([((None, names), factor)])
        return Index([((value, ()), 1)])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.terms == other.terms

    def __repr__(self) -> str:
        return " + ".join(f"{n}*{names}*{atom}" for (atom, names), n in self.terms.items()) or "0"

    def __add__(self, other: IndexLike) -> "Index":
        return Index([*self.terms.items(), *Index.of(other).terms.items()])

    def __sub__(self, other: IndexLike) -> "Index":
        return self + Index.of(other) * -1

    def __mul__(self, other: "Index | Dim") -> "Index":
        """One side must have no atoms."""
        return Index(
            ((atom or other_atom, tuple(sorted(names + more))), factor * times)
            for (atom, names), factor in self.terms.items()
            for (other_atom, more), times in Index.of(other).terms.items()
        )

    def __floordiv__(self, divisor: Dim) -> "Index":
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: Dim) -> "Index":
        return _divide(self, divisor)[1]

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for atom, _ in self.terms if atom))

    @cached_property
    def loops(self) -> frozenset[Loop]:
        return frozenset(loop for atom in self.atoms for loop in atom.loops)

    @property
    def number(self) -> int | None:
        """Its value, if that is known."""
        return self.terms.get((None, ()), 0) if self.terms.keys() <= {(None, ())} else None

    @property
    def dim(self) -> Dim | None:
        """It as a size, if it is a product of sizes."""
        if len(self.terms) != 1 or self.atoms:
            return self.number
        ((_, names), factor), *_ = self.terms.items()
        return make_dim(factor, names) if factor > 0 else None

    @property
    def sole(self) -> Atom | None:
        """The atom that it is."""
        return self.atoms[0] if self.atoms and self.terms == {(self.atoms[0], ()): 1} else None

    def coefficient(self, atom: Atom) -> "Index":
        return Index(((None, names), factor) for (its, names), factor in self.terms.items() if its == atom)

    def stride(self, loop: Loop) -> "Index | None":
        """How far it moves at each turn of `loop`, or `None` if that varies."""
        return None if any(atom != loop and loop in atom.loops for atom in self.atoms) else self.coefficient(loop)

    def parts(self) -> Iterator["Index"]:
        """It, and the numerators within it."""
        yield self
        for atom in self.atoms:
            if isinstance(atom, Division):
                yield from atom.numerator.parts()

    def bound(self, sign: int) -> "Index":
        """Its greatest value, or with a negative `sign` its least, in terms of sizes."""
        total = Index()
        for (atom, names), factor in self.terms.items():
            if atom is None or factor * sign > 0:
                total += Index([((None, names), factor)]) * (_greatest(atom) if atom else 1)
        return total

    @property
    def never_negative(self) -> bool:
        return all(factor > 0 for factor in self.bound(-1).terms.values())

    def is_under(self, limit: IndexLike) -> bool:
        return (Index.of(limit) - self - 1).never_negative

    def typical(self, estimate: Estimate) -> int:
        """The value of an index that has no atoms."""
        return sum(factor * estimate(make_dim(1, names)) for (_, names), factor in self.terms.items())

    def mapped(self, change: Callable[[Loop | Lookup], "Index"]) -> "Index":
        total = Index()
        for (atom, names), factor in self.terms.items():
            if isinstance(atom, Division):
                new = _divide(atom.numerator.mapped(change), atom.divisor)[atom.remainder]
            else:
                new = change(atom) if atom else ONE
            total += new * Index([((None, names), factor)])
        return _shortest(total)


ZERO, ONE = Index(), Index.of(1)


def _greatest(atom: Atom) -> Index:
    if not isinstance(atom, Division):
        return Index.of(atom.extent) - 1
    if atom.remainder:
        return Index.of(atom.divisor) - 1
    top = atom.numerator.bound(1)
    if top.number is not None and isinstance(atom.divisor, int):
        return Index.of(max(top.number, 0) // atom.divisor)
    whole, rest = _multiples(top + 1, atom.divisor)
    return whole - 1 if rest == ZERO else top


def _multiples(index: Index, divisor: Dim) -> tuple[Index, Index]:
    """`whole` and `rest`, such that the index is `whole * divisor + rest`."""
    whole: list[tuple[Term, int]] = []
    for (atom, names), factor in index.terms.items():
        if atom is None and not names and isinstance(divisor, int):
            whole.append(((None, ()), factor // divisor))
        elif (times := quotient(make_dim(abs(factor), names), divisor)) is not None:
            whole.append(((atom, parts(times)[1]), parts(times)[0] * (1 if factor > 0 else -1)))
    return Index(whole), index - Index(whole) * divisor


def _divide(index: Index, divisor: Dim) -> tuple[Index, Index]:
    """The quotient and the remainder."""
    whole, rest = _multiples(index, divisor)
    if not rest.never_negative:
        return Index.of(Division(index, divisor, False)), Index.of(Division(index, divisor, True))
    if rest == ZERO or rest.is_under(divisor):
        return whole, rest
    for (atom, names), factor in rest.terms.items():  # a common factor, beside which the other terms are too small
        common = make_dim(abs(factor), names)
        if atom and common != 1 and (smaller := quotient(divisor, common)) is not None:
            large, small = _multiples(rest, common)
            if small.never_negative and small.is_under(common):
                high, low = _divide(large, smaller)
                return whole + high, low * common + small
    inner = rest.sole
    if isinstance(inner, Division) and not inner.remainder:
        return whole + inner.numerator // (inner.divisor * divisor), Index.of(Division(rest, divisor, True))
    if isinstance(inner, Division) and (times := quotient(inner.divisor, divisor)) is not None:
        return whole + inner.numerator // divisor % times, inner.numerator % divisor
    return whole + Division(rest, divisor, False), Index.of(Division(rest, divisor, True))


def flatten(indices: Sequence[Index], shape: Sequence[Dim]) -> Index:
    """A row-major position."""
    total = ZERO
    for index, size in zip(indices, shape, strict=True):
        total = total * size + index
    return _shortest(total)


def _shortest(total: Index) -> Index:
    """A quotient and a remainder that lie side by side become their numerator again."""
    while (shorter := next(filter(None, (_rejoined(total, atom) for atom in total.atoms)), None)) is not None:
        total = shorter
    return total


def _rejoined(total: Index, atom: Atom) -> Index | None:
    if not isinstance(atom, Division) or not atom.remainder:
        return None
    scale = total.coefficient(atom)
    high = atom.numerator // atom.divisor * atom.divisor * scale
    if any(total.terms.get(term) != factor for term, factor in high.terms.items() if term[0]):
        return None
    return total - high - scale * Index.of(atom) + atom.numerator * scale


def unflatten(position: Index, shape: Sequence[Dim]) -> list[Index]:
    indices = []
    for axis in reversed(range(len(shape))):
        outermost = product(shape[:axis]) == 1
        position, index = (ZERO, position) if outermost and shape[axis] != 1 else _divide(position, shape[axis])
        indices.append(index)
    return indices[::-1]


def is_dense(position: Index, count: Dim) -> bool:
    """Whether its loops reach each of `count` places exactly once."""
    step: Dim = 1
    strides: Mapping[Index, Atom] = {position.coefficient(atom): atom for atom in position.atoms}
    for _ in position.terms:
        if not isinstance(loop := strides.get(Index.of(step)), Loop):
            return False
        step = step * loop.extent
    return step == count
