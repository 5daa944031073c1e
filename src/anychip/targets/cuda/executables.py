"""The kernels in a compiled CUDA module, as IREE's own driver reads them, and two that do its copies and fills."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from anychip.artifact.schedule import COPY, FILL

_HEADER = re.compile(rb"CDA1\0{4}.{8}\0{48}(?=.{4}CDA1)", re.DOTALL)  # of each FlatBuffer that holds an executable
THREADS = 256  # of `COPY` and `FILL`
WIDTHS = {16: "v4.b32", 4: "b32", 1: "b8"}  # bytes that a thread moves at a time


@dataclass(frozen=True)
class Export:
    image: bytes
    threads: tuple[int, ...]
    shared_memory: int = 0


def exports(code: bytes) -> dict[str, Export]:
    found = {f"{name}{width}": Export(_TRANSFERS, (THREADS, 1, 1)) for name in (COPY, FILL) for width in WIDTHS}
    for header in _HEADER.finditer(code):
        executable = _Table(code, header.end())
        images = [module.string(0) for module in executable.tables(1)]
        for export in executable.tables(0):
            (image,), (shared_memory,) = export.numbers(0, 1), export.numbers(3, 1)
            found[export.string(1).decode()] = Export(images[image], export.numbers(2, 3), shared_memory)
    return found


class _Table:
    """Of a FlatBuffer. Fields go by their position in IREE's `cuda_executable_def.fbs`."""

    def __init__(self, data: bytes, reference: int):
        self._data = data
        self._start = self._follow(reference)
        layout = self._start - struct.unpack_from("<i", data, self._start)[0]
        (size,) = struct.unpack_from("<H", data, layout)
        self._offsets = struct.unpack_from(f"<{size // 2 - 2}H", data, layout + 4)

    def _follow(self, reference: int) -> int:
        return reference + int.from_bytes(self._data[reference : reference + 4], "little")

    def _vector(self, field: int) -> tuple[int, int]:
        start = self._follow(self._start + self._offsets[field])
        return start + 4, self._follow(start) - start

    def numbers(self, field: int, count: int) -> tuple[int, ...]:
        if field >= len(self._offsets) or not self._offsets[field]:
            return (0,) * count
        return struct.unpack_from(f"<{count}I", self._data, self._start + self._offsets[field])

    def string(self, field: int) -> bytes:
        start, length = self._vector(field)
        return self._data[start : start + length]

    def tables(self, field: int) -> Iterator["_Table"]:
        start, length = self._vector(field)
        return (_Table(self._data, start + 4 * position) for position in range(length))


def _transfer(name: str, width: int) -> str:
    """It takes a source or four bytes, a target and a length. Each thread moves one piece."""
    piece = "{%r1, %r2, %r3, %r4}" if width == 16 else "%r1"
    read = f"add.u64 %first, %first, %at; ld.global.{WIDTHS[width]} {piece}, [%first];"
    repeat = "cvt.u32.u64 %r1, %first; mov.b32 %r2, %r1; mov.b32 %r3, %r1; mov.b32 %r4, %r1;"
    if width == 1:
        repeat += " cvt.u32.u64 %r2, %at; and.b32 %r2, %r2, 3; shl.b32 %r2, %r2, 3; shr.b32 %r1, %r1, %r2;"
    return f""".visible .entry {name}{width}(.param .u64 first, .param .u64 target, .param .u64 length) {{
      .reg .u64 %first, %target, %length, %at; .reg .b32 %r<5>; .reg .pred %past;
      ld.param.u64 %first, [first]; ld.param.u64 %target, [target]; ld.param.u64 %length, [length];
      mov.u32 %r1, %tid.x; mul.wide.u32 %at, %r1, {width};
      mov.u32 %r1, %ctaid.x; mad.wide.u32 %at, %r1, {width * THREADS}, %at;
      setp.ge.u64 %past, %at, %length; @%past ret;
      {read if name == COPY else repeat}
      add.u64 %target, %target, %at; st.global.{WIDTHS[width]} [%target], {piece};
      ret;
    }}"""


_TRANSFERS = "\n".join(
    [".version 7.0\n.target sm_70\n.address_size 64", *(_transfer(n, w) for n in (COPY, FILL) for w in WIDTHS)]
).encode()
