"""A shader's buffers and shared memory, and the runs of neighbouring elements that it moves at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from anychip.kernels.dsl.buffers import bf16_bits
from anychip.kernels.dsl.values import Index, Type, Value, where

if TYPE_CHECKING:
    from anychip.kernels.dsl.shader import Shader

NARROW = ("f16", "bf16")
WORDS = Type("i32", 4)


def unpacked(f: "Shader", words: Value, dtype: str) -> list[Value]:
    """The 16-bit floats in a vector of two or four words, as vectors of four f32."""
    values = []
    for word in f.parts(words):
        if dtype == "f16":
            pair = f.emit(f"spirv.Bitcast {word} : i32 to vector<2xf16>", Type("f16", 2))
            values += f.parts(pair.cast("extf", "f32"))
        else:
            values += [half.cast("bitcast", "f32") for half in (word << 16, word & -0x10000)]
    return [f.vector(values[n : n + 4]) for n in range(0, len(values), 4)]


def packed(f: "Shader", fours: Sequence[Value], dtype: str) -> Value:
    """The reverse of `unpacked`, rounded to nearest."""
    values, words = [part for four in fours for part in f.parts(four)], []
    for low, high in zip(values[::2], values[1::2], strict=True):
        if dtype == "f16":
            pair = f.vector([low, high]).cast("truncf", "f16")
            words.append(f.emit(f"spirv.Bitcast {pair} : vector<2xf16> to i32", Type("i32")))
        else:
            words.append(bf16_bits(low) | bf16_bits(high) << 16)
    return f.vector(words)


@dataclass(frozen=True)
class Run:
    """Neighbouring elements whose loads have been issued. Nothing waits for those until a form is asked for."""

    fours: Callable[[], list[Value]]
    stored: Callable[[], Value] | None = None  # a quicker way to eight 16-bit floats as a vector of words

    def words(self, f: "Shader", dtype: str) -> Value:
        return self.stored() if self.stored else packed(f, self.fours(), dtype)


@dataclass(frozen=True)
class Memory:
    """A storage buffer, or shared memory.

    It is read and written by *items* of `lanes` elements: one, four, or eight 16-bit floats as a vector of words.
    """

    f: "Shader"
    name: str
    element: str
    lanes: int
    shared: int = 0  # items, if it is the workgroup's

    @property
    def aligned(self) -> bool:
        return self.lanes > 1

    @property
    def _in_words(self) -> bool:
        """Whether its items are vectors of words. IREE 3.14 cannot widen a vector of bf16."""
        return self.lanes == 8 or (self.lanes, self.element) == (4, "bf16")

    @property
    def _item(self) -> Type:
        return Type("i32", self.lanes // 2) if self._in_words else Type(self.element, self.lanes * self.aligned)

    def __str__(self) -> str:
        if self.shared:
            return f"memref<{self.shared}x{self._item}, #gpu.address_space<workgroup>>"
        return f"memref<?x{self._item}, #hal.descriptor_type<storage_buffer>>"

    def load(self, item: Index) -> Value:
        """An item of one or four elements."""
        (value,) = self._widened(self._loaded(item))
        return value

    def store(self, item: Index, *values: Value) -> None:
        if self._in_words:
            value = packed(self.f, values, self.element)
        else:
            value = values[0].cast("truncf", self.element) if self.element in NARROW else values[0]
        self.f.lines.append(f"memref.store {value}, {self.name}[{self.f.value(item)}] : {self}")

    def index(self, item: Index) -> Value:
        return self.load(item).cast("index_cast", "index")

    def four(self, start: Index, first: Value, count: Index) -> Value:
        (value,) = self.run(start, first, count, 4).fours()
        return value

    def run(self, start: Index, first: Value, count: "Index | None", width: int, valid: Value | None = None) -> Run:
        """`width` elements from number `first` of the `count` at `start`, with zeros past those.

        Without a `count` they all exist. With `valid`, they are zeros unless that holds, wherever they start.
        """
        f, items = self.f, []
        for n in range(0, width, self.lanes):
            place, inside = first + n, valid
            if count is not None:
                inside = place < count if valid is None else valid & (place < count)
            place = place + start if inside is None else where(inside, place + start, 0)
            items.append((self._loaded(place // self.lanes), inside))

        def kept() -> list[Value]:
            return [item if inside is None else f.or_zeros(inside, item) for item, inside in items]

        def fours() -> list[Value]:
            values = [value for item in kept() for value in self._widened(item)]
            return values if self.aligned else [f.vector(values[n : n + 4]) for n in range(0, width, 4)]

        return Run(fours, (lambda: kept()[0]) if self.lanes == width == 8 else None)

    def put(self, start: Index, first: Value, count: Index, fours: Sequence[Value]) -> None:
        """Store a run from number `first` of the `count` elements at `start`, less what lies past those."""
        values = fours if self.aligned else [part for four in fours for part in self.f.parts(four)]
        each = self.lanes // 4 or 1
        for n in range(len(values) // each):
            with self.f.when((place := first + n * self.lanes) < count):
                self.store((place + start) // self.lanes, *values[n * each : (n + 1) * each])

    def _loaded(self, item: Index) -> Value:
        def load() -> Value:
            value = self.f.emit(f"memref.load {self.name}[{self.f.value(item)}] : {self}", self._item)
            return value.cast("extf", "f32") if value.type == Type("bf16") else value

        return load() if self.shared else self.f.on_load(load)

    def _widened(self, item: Value) -> list[Value]:
        if self._in_words:
            return unpacked(self.f, item, self.element)
        return [item.cast("extf", "f32") if self.element == "f16" else item]
