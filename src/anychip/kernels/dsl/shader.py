"""A shader under construction. It is written like a CPU kernel, in vectors of four f32 values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.function import Function, symbol_of
from anychip.kernels.dsl.values import INDEX, Index, Type, Value, at_most, where
from anychip.kernels.launch import Launch, ShaderCode, Sizes, TripCount

FOUR, SCALAR = Type("f32", 4), Type("f32")
_ACROSS = 256  # workgroups along the first axis. No axis may have more than 65,535.


@dataclass(frozen=True)
class Memory:
    """A storage buffer, or shared memory.

    If it is `aligned`, it is read and written four elements at a time, at multiples of four.
    """

    f: "Shader"
    name: str
    element: str
    aligned: bool
    shared: int = 0  # items, if it is the workgroup's

    @property
    def _item(self) -> Type:
        return Type(self.element, 4 * self.aligned)

    def __str__(self) -> str:
        if self.shared:
            return f"memref<{self.shared}x{self._item}, #gpu.address_space<workgroup>>"
        return f"memref<?x{self._item}, #hal.descriptor_type<storage_buffer>>"

    def load(self, item: Index) -> Value:
        value = self.f.emit(f"memref.load {self.name}[{self.f.value(item)}] : {self}", self._item)
        return value.cast("extf", "f32") if self.element in ("f16", "bf16") else value

    def store(self, item: Index, value: Value) -> None:
        value = value.cast("truncf", self.element) if self.element in ("f16", "bf16") else value
        self.f.lines.append(f"memref.store {value}, {self.name}[{self.f.value(item)}] : {self}")

    def index(self, item: Index) -> Value:
        return self.load(item).cast("index_cast", "index")

    def four(self, start: Index, first: Value, count: int) -> Value:
        """Four elements from number `first` of the `count` at `start`, with zeros past those."""
        if self.aligned:
            return self.f.or_zeros(first < count, self.load((at_most(first, count - 4) + start) // 4))
        places = [first + n for n in range(4)]
        return self.f.vector([where(n < count, self.load(at_most(n, count - 1) + start), 0.0) for n in places])

    def put_four(self, start: Index, first: Value, count: int, vector: Value) -> None:
        for n, part in enumerate([vector] if self.aligned else self.f.parts(vector)):
            with self.f.when(first + n < count):
                self.store((first + start) // 4 if self.aligned else first + start + n, part)


class Shader(Function):
    """A SPIR-V compute shader under construction."""

    def __init__(self, sizes: Mapping[str, Any], threads: int) -> None:
        super().__init__(VectorUnit(lanes=4, registers=0), sizes)
        self.threads, self._buffers = threads, dict[str, Memory]()
        self.thread = self.emit("gpu.thread_id x", INDEX)

    def buffer(self, name: str, dtype: str, aligned: bool = False) -> Memory:
        """The inputs, the results, and then any scratch buffer. IREE 3.14 cannot widen a vector of bf16."""
        element = "i8" if dtype in ("bool", "u8") else dtype
        self._buffers[name] = Memory(self, self._symbol(name), element, aligned and dtype in ("f32", "f16"))
        return self._buffers[name]

    def shared(self, count: int, vectors: bool = True, element: str = "f32") -> Memory:
        memory = Memory(self, self.fresh(INDEX).name, element, vectors, count)
        self.prologue.append(f"{memory.name} = memref.alloc() : {memory}")
        return memory

    def barrier(self, buffers: bool = False) -> None:
        """A barrier for shared memory, and perhaps for what this workgroup has written to `buffers`."""
        self.lines += ["spirv.MemoryBarrier <Workgroup>, <AcquireRelease|UniformMemory>"] * buffers
        self.lines.append("gpu.barrier")

    @contextmanager
    def workgroup(self, count: Index) -> Iterator[Value]:
        """The body, for each number under `count`."""
        x, y = (self.emit(f"hal.interface.workgroup.id[{axis}] : index", INDEX) for axis in range(2))
        with self.when((number := x + y * _ACROSS) < count):
            yield number

    def parts(self, vector: Value) -> list[Value]:
        return [self.emit(f"vector.extract {vector}[{n}] : f32 from {FOUR}", SCALAR) for n in range(4)]

    def vector(self, parts: Sequence[Value]) -> Value:
        return self.emit(f"vector.from_elements {', '.join(map(str, parts))} : {FOUR}", FOUR)

    def or_zeros(self, condition: Value, vector: Value) -> Value:
        """`vector`, or zeros unless `condition` holds. SPIR-V 1.3 cannot choose between vectors by one condition."""
        return self.vector([where(condition, part, 0.0) for part in self.parts(vector)])

    def transposed(self, vectors: Sequence[Value]) -> list[Value]:
        return [self.vector(column) for column in zip(*map(self.parts, vectors), strict=True)]

    def finish(
        self,
        kernel: str,
        config: str,
        count: Callable[[Sizes], Any],
        steps: TripCount | int,
        scratch: Callable[[Sizes], Any] | None = None,
        results: int = 1,
    ) -> Launch:
        """The shader's launch.

        `count` gives the number of workgroups. `steps` bounds the turns of a thread's loops, which drivers limit.
        """
        inputs = tuple(self._buffers)[: -results - bool(scratch)]
        steps = TripCount(steps) if isinstance(steps, int) else steps
        bindings = [f"#hal.pipeline.binding<storage_buffer{', ReadOnly' * (name in inputs)}>" for name in self._buffers]
        layout = f"layout(#hal.pipeline.layout<constants = {len(self._passed)}, bindings = [{', '.join(bindings)}]>)"
        head = ["%zero = arith.constant 0 : index", f"%unbounded = arith.constant {2**31 - 1} : index"]
        for n, size in enumerate(self._passed.values()):
            head.append(f"{size}_bits = hal.interface.constant.load {layout} ordinal({n}) : i32")
            head.append(f"{size} = arith.index_castui {size}_bits : i32 to index")
        for n, memory in enumerate(self._buffers.values()):
            subspan = f"hal.interface.binding.subspan {layout} binding({n}) alignment(64) offset(%zero)"
            head.append(f"{memory.name} = {subspan} : {memory}{{%unbounded}}")
        code = ShaderCode("\n".join([*head, *self.prologue, *self.lines]), layout, self.threads, steps)
        name = symbol_of(f"shader.{kernel}", code.text)

        def grid(sizes: Sizes) -> tuple[Any, Any, Any]:
            return _ACROSS, ceil_div(count(sizes), _ACROSS), 1

        return Launch(
            f"shader.{kernel}", config, name, code, inputs, tuple(self._passed), grid, scratch, {}, results, self._dims
        )
