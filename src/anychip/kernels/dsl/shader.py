"""A shader under construction. It is written like a CPU kernel, in vectors of four f32 values."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.function import Function, symbol_of
from anychip.kernels.dsl.shader_memory import NARROW, Memory
from anychip.kernels.dsl.values import INDEX, Index, Type, Value, where
from anychip.kernels.launch import Launch, ShaderCode, Sizes, TripCount

_ACROSS = 256  # workgroups along the first axis. No axis may have more than 65,535.
BF16_MARK = "_in_bf16"  # in the symbol of a shader that `has_bf16`
_RADIX = 8  # values that a thread combines between two barriers


def _at_once(load: Callable[[], Value]) -> Value:
    return load()


class Shader(Function):
    """A SPIR-V compute shader under construction. With a `subgroup` size, it asks the device for subgroups of that."""

    def __init__(self, sizes: Mapping[str, Any], threads: int, subgroup: int = 0) -> None:
        super().__init__(VectorUnit(lanes=4, registers=0), sizes)
        self.threads, self.subgroup, self._buffers = threads, subgroup, dict[str, Memory]()
        self.has_bf16 = False  # its matrices of f16 are to become those of bf16, which MLIR lacks
        self.on_load: Callable[[Callable[[], Value]], Value] = _at_once
        self._exchanges: dict[Type, Memory] = {}
        if subgroup:  # Vulkan does not say which of its own numbers lie in one subgroup
            self.thread = self.emit("gpu.subgroup_id : index", INDEX) * subgroup + self.emit("gpu.lane_id", INDEX)
        else:
            self.thread = self.emit("gpu.thread_id x", INDEX)

    def buffer(self, name: str, dtype: str, alignment: int = 1) -> Memory:
        """The inputs, the results, and then any scratch buffer. Each access starts at a multiple of `alignment`."""
        widest = 8 if dtype in NARROW else 4 if dtype in ("f32", "i32") else 1
        lanes = next(count for count in (widest, min(widest, 4), 1) if alignment % count == 0)
        self._buffers[name] = Memory(self, self._symbol(name), "i8" if dtype in ("bool", "u8") else dtype, lanes)
        return self._buffers[name]

    def shared(self, count: int, vectors: bool = True, element: str = "f32") -> Memory:
        memory = Memory(self, self.fresh(INDEX).name, element, 4 if vectors else 1, count)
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

    def prefetch(self, read: Callable[[], object]) -> list[Value]:
        """Issue the loads that `read` makes, and give their items. What it computes from those is dead code."""
        items: list[Value] = []

        def noted(load: Callable[[], Value]) -> Value:
            items.append(load())
            return items[-1]

        self.on_load = noted
        read()
        self.on_load = _at_once
        return items

    @contextmanager
    def prefetched(self, items: Sequence[Value]) -> Iterator[None]:
        """Code whose loads from buffers are those `items`, in order.

        A driver moves a load down to its first use, unless a loop carries the item there.
        """
        waiting = iter(items)
        self.on_load = lambda _: next(waiting)
        yield
        self.on_load = _at_once

    def fold(self, value: Value, combine: Callable[[Value, Value], Value], count: int, apart: int = 1) -> Value:
        """Combine the values of `count` threads that are `apart`, for each of them. Both are powers of two.

        Every thread of the workgroup must come here.
        """
        end = count * apart
        while apart < min(end, self.subgroup) and value.type.element in ("f32", "i32"):
            others = [self._shuffled(part, apart) for part in (self.parts(value) if value.type.lanes else [value])]
            value, apart = combine(value, self.vector(others) if value.type.lanes else others[0]), 2 * apart
        while apart < end:
            if (shared := self._exchanges.get(kind := value.type)) is None:
                shared = self._exchanges[kind] = self.shared(self.threads, bool(kind.lanes), kind.element)
            radix = min(end // apart, _RADIX)
            first = self.thread & ~((radix - 1) * apart)
            shared.store(self.thread, value)
            self.barrier()
            value = functools.reduce(combine, [shared.load(first + n * apart) for n in range(radix)])
            self.barrier()
            apart *= radix
        return value

    def _shuffled(self, value: Value, mask: int) -> Value:
        lanes = self.constant(mask, Type("i32"))
        return self.emit(f"spirv.GroupNonUniformShuffleXor <Subgroup> {value}, {lanes} : {value.type}, i32", value.type)

    def parts(self, vector: Value) -> list[Value]:
        return [vector.lane(n) for n in range(vector.type.lanes)]

    def vector(self, parts: Sequence[Value]) -> Value:
        kind = Type(parts[0].type.element, len(parts))
        return self.emit(f"vector.from_elements {', '.join(map(str, parts))} : {kind}", kind)

    def or_zeros(self, condition: Value, value: Value) -> Value:
        """`value`, or zeros unless `condition` holds. SPIR-V 1.3 cannot choose between vectors by one condition."""
        if not value.type.lanes:
            return where(condition, value, 0)
        return self.vector([where(condition, part, 0) for part in self.parts(value)])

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
        if steps.size and not steps.others and isinstance(known := self.size(steps.size), int):
            steps = TripCount(steps.fixed + steps.more * ceil_div(known, steps.every))
        bindings = [f"#hal.pipeline.binding<storage_buffer{', ReadOnly' * (name in inputs)}>" for name in self._buffers]
        layout = f"layout(#hal.pipeline.layout<constants = {len(self._passed)}, bindings = [{', '.join(bindings)}]>)"
        head = ["%zero = arith.constant 0 : index", f"%unbounded = arith.constant {2**31 - 1} : index"]
        for n, size in enumerate(self._passed.values()):
            head.append(f"{size}_bits = hal.interface.constant.load {layout} ordinal({n}) : i32")
            head.append(f"{size} = arith.index_castui {size}_bits : i32 to index")
        for n, memory in enumerate(self._buffers.values()):
            subspan = f"hal.interface.binding.subspan {layout} binding({n}) alignment(64) offset(%zero)"
            head.append(f"{memory.name} = {subspan} : {memory}{{%unbounded}}")
        code = ShaderCode("\n".join([*head, *self.prologue, *self.lines]), layout, self.threads, steps, self.subgroup)
        name = symbol_of(f"shader.{kernel}{BF16_MARK * self.has_bf16}", code.text)

        def grid(sizes: Sizes) -> tuple[Any, Any, Any]:
            return _ACROSS, ceil_div(count(sizes), _ACROSS), 1

        return Launch(
            f"shader.{kernel}", config, name, code, inputs, tuple(self._passed), grid, scratch, {}, results, self._dims
        )
