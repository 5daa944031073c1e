"""A loop nest's expressions in a shader, one element at a time. Drivers may contract any arithmetic that allows it."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from anychip.core.dtypes import FLOATS
from anychip.core.shapes import Dim
from anychip.kernels.dsl import native, pointwise
from anychip.kernels.dsl.pointwise import held_as
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory
from anychip.kernels.dsl.values import Index as Scalar
from anychip.kernels.dsl.values import Type, Value, intrinsic
from anychip.kernels.loops.indices import ONE, Atom, Index, Lookup, Loop
from anychip.kernels.loops.nest import Apply, Choice, Constant, Expr, Guard, Load, LoopNest, Position, Store

_F32, _I64 = Type("f32"), Type("i64")


def _exact(op: str, *operands: Value) -> Value:
    return operands[0].code.emit(f"spirv.{op} {', '.join(map(str, operands))} {{no_contraction}} : f32", _F32)


def _as_index(x: Value) -> Value:
    """MLIR would merge its own cast with one from a bool, which IREE 3.14 cannot compile."""
    return x.code.emit(f"spirv.SConvert {x} : i64 to i32", Type("i32")).cast("index_cast", "index")


def _to_f16(x: Value) -> Value:
    half = x.code.emit(f"spirv.FConvert {x} {{no_contraction}} : f32 to f16", Type("f16"))
    return x.code.emit(f"spirv.FConvert {half} {{no_contraction}} : f16 to f32", _F32)


_ON_FLOATS: dict[str, Callable[..., Value]] = {
    **{op: partial(_exact, f"F{op.title()}") for op in ("add", "sub", "mul")},
    **{op: partial(intrinsic, op) for op in ("exp", "log", "log2", "erf", "rsqrt")},
    "nearest": partial(intrinsic, "roundeven"),
    **{op: native.ACTIVATIONS[op] for op in ("tanh", "silu", "gelu")},
    "sigmoid": lambda x: native.times_sigmoid(1.0, x),
}


def combine(op: str, x: Value, y: Value) -> Value:
    return (_ON_FLOATS if x.type.is_float and op in _ON_FLOATS else pointwise.OPS)[op](x, y)


def vector_loop(index: Index, unrolled: Sequence[Loop]) -> Loop | None:
    """The loop whose four turns are one aligned vector at this index."""
    runs = (loop for loop in unrolled if index.stride(loop) == ONE)
    return next((loop for loop in runs if all(factor % 4 == 0 for factor in (index - loop).terms.values())), None)


class NestValues:
    """The values of one shader. A thread takes four turns of each `unrolled` loop."""

    def __init__(self, f: Shader, nest: LoopNest, sizes: Mapping[str, str], unrolled: Sequence[Loop]):
        self._f, self._sizes, self._unrolled = f, sizes, unrolled
        self.turn: dict[Loop, int] = dict.fromkeys(unrolled, 0)
        self._known: dict[object, Any] = {}

        def buffer(name: str, dtype: str, by_four: bool) -> Memory:
            return f.buffer(name, dtype, 4 if by_four and dtype in FLOATS else 1)

        self._inputs = [
            buffer(f"in{n}", dtype, all(self._vector_loop(load) for load in nest.loads if load.buffer == n))
            for n, dtype in enumerate(nest.inputs)
        ]
        self.results = {
            store: buffer(f"out{n}", store.dtype, bool(vector_loop(store.index, unrolled)))
            for n, store in enumerate(nest.stores)
        }

    def _vector_loop(self, load: Load) -> Loop | None:
        loop = vector_loop(load.index, self._unrolled)
        alike = all(loop not in index.loops or vector_loop(index, self._unrolled) == loop for index, _ in load.guards)
        return loop if alike else None

    @contextmanager
    def inside(self) -> Iterator[None]:
        """The body of a loop or of a branch, whose values are forgotten after it."""
        known = dict(self._known)
        yield
        self._known = known

    @contextmanager
    def at(self, turn: Mapping[Loop, int]) -> Iterator[None]:
        before, self.turn = self.turn, {**self.turn, **turn}
        yield
        self.turn = before

    def remember(self, key: Expr | Loop, value: Value) -> None:
        self._known[key] = value

    def _once(self, key: object, loops: frozenset[Loop], make: Callable[[], Value]) -> Value:
        if key in self._known:
            return self._known[key]  # type: ignore[no-any-return]
        if (here := (key, *(n for loop, n in self.turn.items() if loop in loops))) not in self._known:
            self._known[here] = make()
        return self._known[here]  # type: ignore[no-any-return]

    def size(self, dim: Dim) -> Scalar:
        return self.index(Index.of(dim))

    def index(self, index: Index, widen: Callable[[Scalar], Scalar] = lambda x: x) -> Scalar:
        total: Scalar = 0
        for (atom, names), factor in index.terms.items():
            factors = [*(self._f.size(self._sizes[name]) for name in names), *([self._atom(atom)] if atom else [])]
            total = total + functools.reduce(operator.mul, map(widen, factors), factor)
        return total

    def _atom(self, atom: Atom) -> Scalar:
        if isinstance(atom, Loop):
            return self._known[atom] + self.turn[atom] if self.turn.get(atom) else self._known[atom]  # type: ignore[no-any-return]
        if isinstance(atom, Lookup):
            return self._once(atom, atom.loops, lambda: _as_index(self.value(atom.value)))
        divide = operator.mod if atom.remainder else operator.floordiv
        numerator = partial(self.index, atom.numerator)
        return self._once(atom, atom.loops, lambda: divide(self._f.value(numerator()), self.size(atom.divisor)))

    def _holds(self, guard: Guard) -> Value:
        index = self._f.value(self.index(guard[0]))
        return index > -1 if guard[1] else index < 0

    def value(self, expr: Expr) -> Value:
        if isinstance(expr, Constant):
            return self._f.constant(pointwise.signed(expr), Type(held_as(expr.dtype)))
        return self._once(expr, expr.loops, lambda: self._made(expr))

    def _made(self, expr: Expr) -> Value:
        if isinstance(expr, Position):
            wide = self.index(expr.index, lambda x: self._f.value(x).cast("index_cast", "i64"))
            return self._f.value(wide, _I64)
        if isinstance(expr, Load):
            value = self._load(expr)
            return ~value.equals(0) if expr.dtype == "bool" else value
        if isinstance(expr, Choice):
            return pointwise.OPS["where"](self._holds((expr.index, False)), *map(self.value, expr.operands))
        assert isinstance(expr, Apply), "a reduction is computed before anything reads it"
        arguments = [self.value(each) for each in expr.arguments]
        if (expr.op, expr.dtype) == ("round", "f16"):
            return _to_f16(*arguments)
        is_own = arguments[0].type.is_float and expr.op in _ON_FLOATS
        return _ON_FLOATS[expr.op](*arguments) if is_own else pointwise.compute(expr, arguments)

    def _load(self, load: Load) -> Value:
        memory, loop = self._inputs[load.buffer], self._vector_loop(load)
        if not (memory.aligned and loop):
            return self._guarded(load, memory)
        with self.at({loop: 0}):
            four = self._once((load, "four"), load.loops, partial(self._guarded, load, memory))
        return four.lane(self.turn[loop])

    def _guarded(self, load: Load, memory: Memory) -> Value:
        place = self._f.value(self.index(load.index))
        read = partial(memory.load, place // 4 if memory.aligned else place)
        if not load.guards:
            return read()
        kind = Type("i8" if load.dtype == "bool" else held_as(load.dtype), 4 * memory.aligned)
        inside = functools.reduce(operator.and_, map(self._holds, load.guards))
        return self._f.either(inside, read, lambda: self._f.constant(0, kind))

    def store(self, store: Store) -> None:
        """An aligned vector is stored at the first of its four turns."""
        memory, loop = self.results[store], vector_loop(store.index, self._unrolled)
        if not (memory.aligned and loop):
            value = self.value(store.unrounded)
            memory.store(self.index(store.index), value.cast("extui", "i8") if store.dtype == "bool" else value)
        elif not self.turn[loop]:
            parts = []
            for n in range(4):
                with self.at({loop: n}):
                    parts.append(self.value(store.unrounded))
            memory.store(self._f.value(self.index(store.index)) // 4, self._f.vector(parts))
