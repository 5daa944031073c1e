"""Flat memory. Floats are f32 in registers, whatever type they are stored in."""

from dataclasses import dataclass

from anychip.core.records import replace
from anychip.kernels.dsl.values import Code, Index, Type, Value, shuffle, where

CACHE_LINE = 64
FLOATS = ("f32", "f16", "bf16")
BYTES = {"f32": 4, "f16": 2, "bf16": 2, "fp8": 1, "bool": 1, "i8": 1, "i16": 2, "i32": 4, "index": 8}

# bf16 is handled as bits, so that no processor needs an instruction or a library call for it.
_STORED_AS = {"bf16": "i16", "fp8": "i8", "bool": "i8", "u8": "i8", "index": "i64"}
# An e4m3 code is loaded as the f16 with its bits, which is so many times smaller. A NaN comes out finite.
FP8_FACTOR = 256


def stored_as(dtype: str) -> str:
    return _STORED_AS.get(dtype, dtype)


def bf16_bits(value: Value) -> Value:
    """The nearest bf16, in the low half of an i32."""
    bits = value.cast("bitcast", "i32")
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(value.equals(value), nearest_even, 0x7FC0)  # rounding can undo a NaN


@dataclass(frozen=True)
class Buffer:
    """A position in memory; `buffer + n` is `n` elements further on, as with a pointer."""

    code: Code
    name: str
    memref: str
    dtype: str
    lanes: int  # in one load
    offset: Index = 0
    blank: int = 0  # the bits that stand for zero

    def __add__(self, elements: Index) -> "Buffer":
        return replace(self, offset=self.offset + elements)

    def by(self, lanes: int) -> "Buffer":
        """The same memory, loaded `lanes` at a time."""
        return replace(self, lanes=lanes)

    def unless(self, condition: Value, other: "Buffer") -> "Buffer":
        """This position, or `other` where `condition` holds."""
        code = self.code
        alike = code.emit(f"memref.cast {other.name} : {other.memref} to {self.memref}", Type(self.memref))
        name = where(condition, alike, Value(code, self.name, alike.type)).name
        return replace(self, name=name, offset=where(condition, code.value(other.offset), code.value(self.offset)))

    def raw(self) -> "Buffer":
        """The same bf16 memory, as bits."""
        return replace(self, dtype=stored_as(self.dtype))

    def pairs(self, index: Index = 0, mask: Value | None = None) -> Value:
        """One vector with the bits of two neighbouring bf16 elements in each lane."""
        return self.raw().by(2 * self.lanes).load(index, mask).as_vector_of("f32")

    def pair(self, index: Index) -> Value:
        return self.by(1).pairs(index).sum()

    def __getitem__(self, index: Index) -> Value:
        """One element, as a scalar."""
        return self._widen(self.code.emit(f"memref.load {self._at(index)} : {self.memref}", self._stored(0)))

    def load(self, index: Index = 0, mask: Value | None = None) -> Value:
        """One vector. Lanes outside `mask` are zero, and their memory is not touched."""
        at, type = self._at(index), self._stored(self.lanes)
        if mask is None:
            return self._widen(self.code.emit(f"vector.load {at} : {self.memref}, {type}", type))
        zero = self.code.constant(self.blank, type)
        types = f"{self.memref}, {mask.type}, {type} into {type}"
        return self._widen(self.code.emit(f"vector.maskedload {at}, {mask}, {zero} : {types}", type))

    def store(self, index: Index, value: Value, mask: Value | None = None) -> None:
        """A scalar, or a vector of any width."""
        if self.dtype == "bf16" and self.code.rounds_to_bf16 and value.type.lanes > 16 and not value.type.lanes % 16:
            for start in range(0, value.type.lanes, 16):
                picks = range(start, start + 16)
                part = None if mask is None else shuffle(mask, mask, picks)
                self.store(index + start, shuffle(value, value, picks), part)
            return
        at, stored = self._at(index), self._narrow(value)
        if not stored.type.lanes:
            self.code.lines.append(f"memref.store {stored}, {at} : {self.memref}")
        elif mask is None:
            self.code.lines.append(f"vector.store {stored}, {at} : {self.memref}, {stored.type}")
        else:
            types = f"{self.memref}, {mask.type}, {stored.type}"
            self.code.lines.append(f"vector.maskedstore {at}, {mask}, {stored} : {types}")

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        """One element for each lane of `offsets`. Lanes outside `mask` are zero."""
        type = self._stored(offsets.type.lanes)
        mask, zero = self._all_unless(mask, type.lanes), self.code.constant(self.blank, type)
        types = f"{self.memref}, {offsets.type}, {mask.type}, {type} into {type}"
        return self._widen(self.code.emit(f"vector.gather {self._at(0)}[{offsets}], {mask}, {zero} : {types}", type))

    def scatter(self, offsets: Value, value: Value, mask: Value | None = None) -> None:
        stored, mask = self._narrow(value), self._all_unless(mask, value.type.lanes)
        types = f"{self.memref}, {offsets.type}, {mask.type}, {stored.type}"
        self.code.lines.append(f"vector.scatter {self._at(0)}[{offsets}], {mask}, {stored} : {types}")

    def _all_unless(self, mask: Value | None, lanes: int) -> Value:
        return self.code.constant(True, Type("i1", lanes)) if mask is None else mask

    def atomic(self, how: str, index: Index, operand: Index) -> Value:
        """Combine an element of type index with `operand`, and give its old value. `how` is "addi" or "maxs".

        What a thread wrote before this is seen by any thread after a later one on that element.
        """
        given = self._narrow(self.code.value(operand))
        operation = (
            f"memref.atomic_rmw {how} {given}, {self._at(index)} : ({given.type}, {self.memref}) -> {given.type}"
        )
        return self._widen(self.code.emit(operation, given.type))

    def prefetch(self, index: Index) -> None:
        """Start bringing a cache line to the second level."""
        self.code.lines.append(f"memref.prefetch {self._at(index)}, read, locality<2>, data : {self.memref}")

    def _at(self, index: Index) -> str:
        return f"{self.name}[{self.code.value(self.offset + index)}]"

    def _stored(self, lanes: int) -> Type:
        return Type(stored_as(self.dtype), lanes)

    def _widen(self, stored: Value) -> Value:
        if self.dtype == "f16":
            return stored.cast("extf", "f32")
        if self.dtype == "bf16":
            return (stored.cast("extui", "i32") << 16).cast("bitcast", "f32")
        if self.dtype == "fp8":
            return (stored.cast("extsi", "i16") << 7 & ~0x4000).cast("bitcast", "f16").cast("extf", "f32")
        return stored.cast("index_cast", "index") if self.dtype == "index" else stored

    def _narrow(self, value: Value) -> Value:
        if self.dtype == "f16":
            return value.cast("truncf", "f16")
        if self.dtype == "bf16" and self.code.rounds_to_bf16 and value.type.lanes == 16:
            halves = Type("i16", 16)
            operation = f'llvm.inline_asm "vcvtneps2bf16 $1, $0", "=v,v" {value} : ({value.type}) -> {halves}'
            return self.code.emit(operation, halves)
        if self.dtype == "bf16":
            return bf16_bits(value).cast("trunci", "i16")
        return value.cast("index_cast", "i64") if self.dtype == "index" else value


@dataclass(frozen=True)
class Matrix:
    """A row-major matrix in memory."""

    start: Buffer
    pitch: Index

    def row(self, index: Index) -> Buffer:
        return self.start + index * self.pitch
