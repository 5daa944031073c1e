"""A kernel under construction: its arguments, its loops and its branches.

The Python that describes a kernel runs once, and reads like the code that it writes:

    f = Function(unit, site.sizes)
    x, out = f.input("x", "f16"), f.result("f16")
    for column, mask in f.vectors(f.size("width")):
        out.store(column, x.load(column, mask) * 2, mask)

A loop over `f.range` or `f.vectors` is a loop in the kernel. Any other Python loop is unrolled.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from anychip.core.records import replace
from anychip.core.target import STACK_BYTES, VectorUnit
from anychip.kernels.dsl.buffers import BYTES, Buffer, stored_as
from anychip.kernels.dsl.values import INDEX, Code, Index, Type, Value
from anychip.kernels.launch import DeclinedError, Launch, Sizes, VectorCode
from anychip.kernels.sites import Size
from anychip.weights.layouts import ALIGNMENT, PLAIN, Layout

# IREE 3.14's workers claim eight workgroups at a time, so two threads would split 24 of them 16 to 8. Each of our tasks
# is one workgroup and seven empty ones, so that a claim is one task.
_CLAIM = 8

_UNBOUNDED = 2**40  # a binding must state a length, which nothing checks


class StackError(DeclinedError):
    """A kernel does not fit on a worker's stack."""


class Function(Code):
    """A CPU kernel. `sizes` are a site's, or for a user's op, numbers and dynamic sizes from its shapes."""

    def __init__(self, unit: VectorUnit, sizes: Mapping[str, Any]) -> None:
        super().__init__(unit.bf16_dot)
        self.unit, self.lanes = unit, unit.lanes
        self._sizes = sizes
        self._dims = {name: size for name, size in sizes.items() if not isinstance(size, Size)}
        self._symbols = {f"%{name}" for name in ("zero", "unbounded", "id0", "id1", "id2", "mark", "all")}
        self._bound: dict[str, list[str]] = {"inputs": [], "results": [], "scratch": []}
        self._passed: dict[str, Value] = {}
        self._inputs: dict[str, Layout] = {}
        self._stack_bytes = 0
        self._head = [f"%zero = arith.constant 0 : index\n%unbounded = arith.constant {_UNBOUNDED} : index"]
        self._head += [f"%id{axis} = stream.dispatch.workgroup.id[{axis}] : index" for axis in range(3)]
        self._given = [(f"%id{axis}", "index") for axis in range(3)]

    def input(self, name: str, dtype: str, layout: Layout = PLAIN, blank: int = 0) -> Buffer:
        self._inputs[name] = layout
        return replace(self._bind("inputs", name, dtype), blank=blank)

    def result(self, dtype: str) -> Buffer:
        """The next of the results."""
        return self._bind("results", "result", dtype)

    def scratch(self, dtype: str) -> Buffer:
        """A buffer after the results, whose bytes are given to `launch`."""
        return self._bind("scratch", "scratch", dtype)

    def viewed(self, bound: Buffer, dtype: str) -> Buffer:
        """The memory of an input or a result, as elements of another type."""
        return self._subspan(self._symbol(f"{bound.name[1:]}_{dtype}"), bound.name, dtype)

    def stack(self, elements: int, dtype: str = "f32") -> Buffer:
        """Uninitialised memory that belongs to one workgroup."""
        self._stack_bytes += elements * BYTES[dtype]
        if self._stack_bytes > STACK_BYTES:
            raise StackError(f"the kernel would need {self._stack_bytes} bytes of stack")
        name, memref = self.fresh(INDEX).name, f"memref<{elements}x{stored_as(dtype)}>"
        self.prologue.append(f"{name} = memref.alloca() alignment = {ALIGNMENT} : {memref}")
        return Buffer(self, name, memref, dtype, self.lanes)

    def size(self, name: str) -> Index:
        """One of the site's sizes: an integer if it is known, and otherwise an argument of the kernel."""
        size = self._sizes[name]
        known = size.value if isinstance(size, Size) else size
        if isinstance(known, int):
            return known
        if name not in self._passed:
            self._passed[name] = Value(self, self._symbol(name), INDEX)
        return self._passed[name]

    @contextmanager
    def task(self) -> Iterator[tuple[Value, Value]]:
        """The body, run for each pair of numbers under the counts given to `launch`; the first changes fastest."""
        filler, inner, outer = (Value(self, f"%id{axis}", INDEX) for axis in range(3))
        with self.when(filler.equals(0)):
            yield inner, outer

    def scalar(self, number: float) -> Value:
        return self.constant(number, Type("f32"))

    def splat(self, number: float, lanes: int = 0) -> Value:
        return self.constant(number, Type("f32", lanes or self.lanes))

    def positions(self, first: Index, lanes: int = 0) -> Value:
        """`first`, `first + 1` and so on, as a vector of i32."""
        lanes = lanes or self.lanes
        return self.constant(range(lanes), Type("i32", lanes)) + self.value(first).cast("index_cast", "i32")

    def first_lanes(self, count: Index, lanes: int) -> Value:
        """The mask of the first `count` among `lanes`."""
        if isinstance(count, Value):
            return self.positions(0, lanes) < count.cast("index_cast", "i32")
        return self.constant([lane < count for lane in range(lanes)], Type("i1", lanes))

    def every_lane(self, condition: Value) -> Value:
        """The mask of all lanes or none."""
        return self.value(condition, Type("i1", self.lanes))

    def range(self, start: Index, stop: Index, step: int = 1, carry: list[Value] | None = None) -> Iterator[Value]:
        """A loop. Assign to the items of `carry` in its body; afterwards they hold the last iteration's values."""
        carry = [] if carry is None else carry
        index = self.fresh(INDEX)
        header = f"scf.for {index} = {self.value(start)} to {self.value(stop)} step {self.value(step)}"
        results, types = [self.fresh(each.type) for each in carry], ", ".join(str(each.type) for each in carry)
        if carry:
            initial, carry[:] = carry[:], [self.fresh(each.type) for each in carry]
            arguments = ", ".join(f"{inner} = {outer}" for inner, outer in zip(carry, initial, strict=True))
            header = f"{', '.join(map(str, results))} = {header} iter_args({arguments}) -> ({types})"
        self.lines.append(header + " {")
        yield index
        if carry:
            self.lines.append(f"scf.yield {', '.join(map(str, carry))} : {types}")
        self.lines.append("}")
        carry[:] = results

    def vectors(
        self, count: Index, lanes: int = 0, carry: list[Value] | None = None, exact: bool = False
    ) -> Iterator[tuple[Index, Value | None]]:
        """Cover `count` elements: whole vectors, then a masked one unless `count` is an `exact` multiple."""
        lanes = lanes or self.lanes
        tail = 0 if exact or lanes == 1 else count % lanes
        whole = count - tail
        if isinstance(whole, Value) or whole:
            for start in self.range(0, whole, lanes, carry):
                yield start, None
        if isinstance(tail, Value):
            for start in self.range(whole, count, lanes, carry):
                yield start, self.first_lanes(tail, lanes)
        elif tail:
            yield whole, self.first_lanes(tail, lanes)

    @contextmanager
    def when(self, condition: Value | Literal[True]) -> Iterator[None]:
        self.lines.append(f"scf.if {self.value(condition, Type('i1'))} {{")
        yield
        self.lines.append("}")

    def repeat_while(self, condition: Callable[[Value], Value]) -> None:
        """A loop of `condition` alone, which gets the number of earlier turns."""
        turns, again = self.fresh(INDEX), self.fresh(INDEX)
        self.lines.append(f"{self.fresh(INDEX)} = scf.while ({turns} = {self.value(0)}) : (index) -> index {{")
        self.lines += [f"scf.condition({condition(turns)}) {turns} : index", f"}} do {{ ^bb0({again}: index):"]
        self.lines += [f"scf.yield {again + 1} : index", "}"]

    def either(self, condition: Value, yes: Callable[[], Value], no: Callable[[], Value]) -> Value:
        """The value of one branch. The other is not run."""
        start = len(self.lines)
        for branch, end in ((yes, "} else {"), (no, "}")):
            value = branch()
            self.lines += [f"scf.yield {value} : {value.type}", end]
        result = self.fresh(value.type)
        self.lines.insert(start, f"{result} = scf.if {condition} -> ({value.type}) {{")
        return result

    def launch(
        self,
        kernel: str,
        config: str,
        tasks: Callable[[Sizes], tuple[Any, Any]],
        scratch: Callable[[Sizes], Any] | None = None,
    ) -> Launch:
        def grid(sizes: Sizes) -> tuple[Any, Any, Any]:
            return _CLAIM, *tasks(sizes)

        arguments = [f"{symbol}_binding: !stream.binding" for group in self._bound.values() for symbol in group]
        arguments += [f"{size}: index" for size in self._passed.values()]
        given = (*self._given, *((size.name, "index") for size in self._passed.values()))
        code = VectorCode(", ".join(arguments), "\n".join(self._head), given, "\n".join([*self.prologue, *self.lines]))
        layouts = {input: layout for input, layout in self._inputs.items() if layout != PLAIN}
        operands = tuple(self._inputs), tuple(self._passed)
        results = len(self._bound["results"])
        return Launch(
            kernel, config, symbol_of(kernel, code.text), code, *operands, grid, scratch, layouts, results, self._dims
        )

    def _symbol(self, name: str) -> str:
        """An MLIR name that is not yet taken."""
        symbol = f"%{_identifier(name)}"
        while symbol in self._symbols:
            symbol += "_"
        self._symbols.add(symbol)
        return symbol

    def _bind(self, group: str, name: str, dtype: str) -> Buffer:
        self._bound[group].append(symbol := self._symbol(name))
        return self._subspan(symbol, symbol, dtype)

    def _subspan(self, symbol: str, binding: str, dtype: str) -> Buffer:
        memref = f"memref<?x{stored_as(dtype)}>"
        self._head.append(
            f"{symbol} = stream.binding.subspan {binding}_binding[%zero] : !stream.binding -> {memref}{{%unbounded}}"
        )
        self._given.append((symbol, memref))
        return Buffer(self, symbol, memref, dtype, self.lanes)


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


def symbol_of(kernel: str, text: str) -> str:
    """A launch's name, which follows its code."""
    return f"{_identifier(kernel)}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
