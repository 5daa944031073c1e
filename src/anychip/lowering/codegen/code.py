"""MLIR text under construction. Each op goes into the outermost loop where its operands exist, and only once."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from anychip.core.sizes import ceil_div


class Unsupported(Exception):
    """Our generator does not cover a dispatch. The dispatch stays with IREE's code generator."""


@dataclass(frozen=True)
class Loop:
    """The bounds of a loop, for counting trips. A thread takes at most `end / stride` turns."""

    end: "Size"
    stride: int
    inner: "list[Loop]"


@dataclass(eq=False)
class Scope:
    """The body of a function or a loop, with the values that it has computed."""

    depth: int = 0
    uniform: bool = True  # all threads of a workgroup are here together, so they may wait for each other
    lines: list[str] = field(default_factory=list)
    known: dict[object, "list[Scalar]"] = field(default_factory=dict)
    loops: list[Loop] = field(default_factory=list)


@dataclass(frozen=True)
class Scalar:
    """An SSA value, with the scope that defines it."""

    name: str
    type: str
    scope: Scope
    axes: frozenset[int] = frozenset()  # the axes of the result that it varies along


Size = int | Scalar


class Code:
    """A function under construction."""

    def __init__(self) -> None:
        self.top = Scope()
        self.definitions: dict[str, tuple[str, Sequence[Scalar]]] = {}  # the op and the operands behind a name
        self.extents: list[Size] = []  # counts of elements that could pass 2**31 though each buffer is under 4 GiB
        self._numbers = itertools.count()

    def name(self) -> str:
        return f"%v{next(self._numbers)}"

    def innermost(self, values: Iterable[Size]) -> Scope:
        scopes = [value.scope for value in values if isinstance(value, Scalar)]
        return max(scopes, key=lambda scope: scope.depth, default=self.top)

    def emit(self, text: str, types: Sequence[str], operands: Sequence[Scalar]) -> list[Scalar]:
        """Add an op, unless the same one is there. `text` is an op without side effects, less its result names."""
        scope = self.innermost(operands)
        if text not in scope.known:
            axes = frozenset(axis for operand in operands for axis in operand.axes)
            scope.known[text] = [Scalar(self.name(), kind, scope, axes) for kind in types]
            scope.lines.append(f"{', '.join(result.name for result in scope.known[text])} = {text}")
            self.definitions[scope.known[text][0].name] = text, operands
        return scope.known[text]

    def op(self, name: str, kind: str, *operands: Size, attributes: str = "") -> Scalar:
        values = [self.index(operand) for operand in operands]
        names, types = ", ".join(value.name for value in values), ", ".join(value.type for value in values)
        return self.emit(f'"{name}"({names}) {attributes} : ({types}) -> {kind}', [kind], values)[0]

    def constant(self, value: int, kind: str) -> Scalar:
        if kind.startswith("complex"):
            part = kind.removeprefix("complex<").removesuffix(">")
            return self.op("complex.create", kind, self.constant(value, part), self.constant(0, part))
        return self.emit(f"arith.constant {float(value) if 'f' in kind else value} : {kind}", [kind], [])[0]

    def index(self, size: Size) -> Scalar:
        return self.constant(size, "index") if isinstance(size, int) else size

    def add(self, x: Size, y: Size) -> Size:
        if isinstance(x, int) and isinstance(y, int):
            return x + y
        return y if x == 0 else x if y == 0 else self.op("arith.addi", "index", x, y)

    def multiply(self, *factors: Size) -> Size:
        total: Size = 1
        for factor in factors:
            if isinstance(total, int) and isinstance(factor, int):
                total *= factor
            elif 0 in (total, factor) or 1 in (total, factor):
                total = 0 if 0 in (total, factor) else factor if total == 1 else total
            else:
                total = self.op("arith.muli", "index", total, factor)
        return total

    def divide_up(self, x: Size, y: int) -> Size:
        return ceil_div(x, y) if isinstance(x, int) else x if y == 1 else self.op("arith.ceildivui", "index", x, y)

    def compare(self, predicate: str, x: Size, y: Size) -> Scalar:
        x, y = self.index(x), self.index(y)
        return self.emit(f"arith.cmpi {predicate}, {x.name}, {y.name} : index", ["i1"], [x, y])[0]

    def select(self, condition: Scalar, x: Size, y: Size) -> Scalar:
        return self.op("arith.select", self.index(x).type, condition, x, y)

    def join(self, indices: Sequence[Size], sizes: Sequence[Size]) -> Size:
        """A row-major position. As a sum of terms, so that those of the outer loops are computed there."""
        terms = [self.multiply(index, self.multiply(*sizes[axis + 1 :])) for axis, index in enumerate(indices)]
        position: Size = 0
        for term in sorted(terms, key=lambda term: self.innermost([term]).depth):
            position = self.add(position, term)
        return position

    def split(self, position: Size, sizes: Sequence[Size]) -> list[Size]:
        indices: list[Size] = []
        for axis in reversed(range(len(sizes))):
            if sizes[axis] == 1 or position == 0:
                indices.append(0)
            elif all(size == 1 for size in sizes[:axis]):
                indices.append(position)
            else:
                indices.append(self.op("arith.remui", "index", position, sizes[axis]))
                position = self.op("arith.divui", "index", position, sizes[axis])
        return indices[::-1]

    def loop(
        self,
        parent: Scope,
        bounds: tuple[Size, Size, Size],
        initial: Sequence[Scalar],
        body: Callable[[Scalar, list[Scalar]], Sequence[Scalar]],
        axes: frozenset[int] = frozenset(),
        uniform: bool = False,
        stride: int = 1,
        turns: int | None = None,
    ) -> list[Scalar]:
        """Add a loop.

        `body` gets the counter and the carried values, and returns their next values. `axes` marks the results.

        Where the step is not a number, `stride` is the least that it is in a loop of several turns. A loop that starts
        far from zero gives the most `turns` that it takes.
        """
        start, end, step = (self.index(bound).name for bound in bounds)
        scope = Scope(parent.depth + 1, uniform)
        counter = Scalar(self.name(), "index", scope)
        carried = [Scalar(self.name(), value.type, scope) for value in initial]
        following = body(counter, carried)
        results = [Scalar(self.name(), value.type, parent, axes) for value in initial]
        head = f"scf.for {counter.name} = {start} to {end} step {step}"
        if initial:
            types = ", ".join(value.type for value in initial)
            pairs = ", ".join(f"{inner.name} = {outer.name}" for inner, outer in zip(carried, initial, strict=True))
            head = f"{', '.join(result.name for result in results)} = {head} iter_args({pairs}) -> ({types})"
            scope.lines.append(f"scf.yield {', '.join(value.name for value in following)} : {types}")
        parent.lines += [head + " {", *scope.lines, "}"]
        stride = bounds[2] if isinstance(bounds[2], int) else stride
        parent.loops.append(Loop(turns or bounds[1], stride, scope.loops))
        return results
