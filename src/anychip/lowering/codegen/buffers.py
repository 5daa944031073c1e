"""A dispatch's tensors as flat buffers, and the slices that it reads and writes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from anychip.lowering.codegen.code import Code, Scalar, Scope, Size, Unsupported


@dataclass(frozen=True)
class Slice:
    """The part of a buffer that a load or a store covers."""

    offsets: list[Size]
    sizes: list[Size]
    strides: list[Size]
    kept: list[int]  # the axes that the slice's own tensor has; the others have size 1

    @property
    def shape(self) -> list[Size]:
        return [self.sizes[axis] for axis in self.kept]

    def locate(self, code: Code, indices: Sequence[Size]) -> list[Size]:
        inner = dict(zip(self.kept, indices, strict=True))
        steps = enumerate(zip(self.offsets, self.strides, strict=True))
        return [code.add(offset, code.multiply(inner.get(axis, 0), stride)) for axis, (offset, stride) in steps]


class Buffer:
    """One binding of a dispatch, as flat memory. A bool is a byte in memory, and a complex number is two reals."""

    def __init__(self, code: Code, binding: str, byte_offset: Size, shape: Sequence[Size], element: str):
        """`binding` is the attributes of IREE's own subspan."""
        self._code, self._shape, self._element = code, shape, element
        self._parts = 2 if element.startswith("complex") else 1
        self._stored = "i8" if element == "i1" else element.removeprefix("complex<").removesuffix(">")
        width = int(re.sub(r"\D", "", self._stored) or 0) // 8
        if width not in (1, 2, 4, 8):
            raise Unsupported(element)
        # IREE can only lower a memref whose offset is zero or whose type it chose itself, so indices carry the offset.
        self._start = code.op("arith.divui", "index", byte_offset, width)
        self._type = f"memref<?x{self._stored}, #hal.descriptor_type<storage_buffer>>"
        length = code.add(self._start, code.multiply(*shape, self._parts))
        code.extents += [code.multiply(*shape)] if width == 1 else []
        attributes = f"{{{binding}, operandSegmentSizes = array<i32: 1, 1>}}"
        self._memory = code.op("hal.interface.binding.subspan", self._type, 0, length, attributes=attributes)

    def _positions(self, indices: Sequence[Size]) -> list[Scalar]:
        code = self._code
        first = code.add(self._start, code.multiply(code.join(indices, self._shape), self._parts))
        return [code.index(code.add(first, part)) for part in range(self._parts)]

    def load(self, indices: Sequence[Size]) -> Scalar:
        parts = [self._code.op("memref.load", self._stored, self._memory, at) for at in self._positions(indices)]
        if self._element == "i1":
            return self._code.op("arith.trunci", "i1", *parts)
        return self._code.op("complex.create", self._element, *parts) if self._parts == 2 else parts[0]

    def store(self, scope: Scope, value: Scalar, indices: Sequence[Size]) -> None:
        parts = [value]
        if self._element == "i1":
            parts = [self._code.op("arith.extui", "i8", value)]
        elif self._parts == 2:
            parts = [self._code.op(name, self._stored, value) for name in ("complex.re", "complex.im")]
        for part, at in zip(parts, self._positions(indices), strict=True):
            scope.lines.append(f"memref.store {part.name}, {self._memory.name}[{at.name}] : {self._type}")
