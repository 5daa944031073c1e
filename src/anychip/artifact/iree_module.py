"""A reader of the module files that IREE 3.14 writes, for what its bindings do not tell: where the kernels are.

A module is a ZIP archive without compression. Its first member is a FlatBuffer, which says where the others lie, and
each of those is a FlatBuffer for one executable.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

from anychip.artifact.launch_plan import Kernel, LaunchPlan
from anychip.core.dtypes import Array
from anychip.core.records import replace
from anychip.core.sizes import round_up
from anychip.support.checksums import checksum

_ZIP_MEMBER = struct.Struct("<4s22xHH")  # its magic, and the sizes of the name and the extra field before its data
_EXECUTABLE = struct.Struct("<4s60x")  # its format. The FlatBuffer follows.
_SIZE, _BACK, _SHORT, _LONG, _TRIPLE = map(struct.Struct, ("<I", "<i", "<H", "<Q", "<3I"))
_ALIGNMENT = 64  # of the first segment after the module's FlatBuffer

# The position of each field that we read, by its table in bytecode_module_def.fbs
_EXPORTED_FUNCTIONS, _FUNCTION_SIGNATURES, _RODATA_SEGMENTS = 7, 8, 9  # BytecodeModuleDef
_LOCAL_NAME, _INTERNAL_ORDINAL = 0, 1  # ExportFunctionDef
_ATTRS = 1  # FunctionSignatureDef
_KEY, _VALUE = 0, 1  # AttrDef
_EXTERNAL_DATA_OFFSET, _EXTERNAL_DATA_LENGTH = 3, 4  # RodataSegmentDef
# in the schema of CUDA's executable format, CDA1,
_EXPORTS, _MODULES = 0, 1  # ExecutableDef
_IMAGE = 0  # ModuleDef
_MODULE_ORDINAL, _KERNEL_NAME, _BLOCK_DIMS, _SHARED_MEMORY = 0, 1, 2, 3  # ExportDef
# and in that of Vulkan's, VKE1. A ShaderModuleDef has its image where a ModuleDef does.
_PIPELINES, _SHADER_MODULES = 0, 3  # ExecutableDef
_ENTRY_POINT, _SUBGROUP_SIZE = 1, 3  # PipelineDef, which also starts with the ordinal of its module


def kernel_name(symbol: str) -> str:
    """The name of an export in a plan, which is the one that IREE gives it in a CUDA image."""
    return re.sub(r"\W", "_", symbol)


class IreeModule:
    """A parsed IREE bytecode module. Raises `ValueError` where `code` is not laid out as it should be."""

    def __init__(self, code: Array | bytes):
        self._code, self._data = code, memoryview(code if isinstance(code, bytes) else code.data)
        data = self._data
        magic, name, extra = _read(_ZIP_MEMBER, data, 0)
        if magic != b"PK\3\4":
            raise ValueError("it is not an IREE module")
        start = _ZIP_MEMBER.size + name + extra
        self._root = Table(data, start + _SIZE.size)
        self._segments = round_up(start + _SIZE.size + _read(_SIZE, data, start)[0], _ALIGNMENT)

    def reflection(self, function: str) -> dict[str, str]:
        """An exported function's attributes. Empty if there is no such function."""
        for export in self._root.tables(_EXPORTED_FUNCTIONS):
            if export.text(_LOCAL_NAME) == function:
                (ordinal,) = export.scalars(_INTERNAL_ORDINAL, _SIZE)
                signatures = list(self._root.tables(_FUNCTION_SIGNATURES))[ordinal:][:1]
                attributes = (each for table in signatures for each in table.tables(_ATTRS))
                return {each.text(_KEY): each.text(_VALUE) for each in attributes}
        return {}

    def kernels(self) -> dict[str, Kernel]:
        """The kernels of the executables whose format a launch plan can use."""
        found = {}
        for export, (start, size) in self._exports(b"CDA1", _EXPORTS, _MODULES):
            (x, y, z), (shared_memory,) = export.scalars(_BLOCK_DIMS, _TRIPLE), export.scalars(_SHARED_MEMORY, _SIZE)
            found[export.text(_KERNEL_NAME)] = Kernel(start, size, (x, y, z), shared_memory)
        for pipeline, (start, words) in self._exports(b"VKE1", _PIPELINES, _SHADER_MODULES):
            name, (subgroup_size,) = pipeline.text(_ENTRY_POINT), pipeline.scalars(_SUBGROUP_SIZE, _SIZE)
            found[kernel_name(name)] = Kernel(start, _SIZE.size * words, (0, 0, 0), 0, name, subgroup_size)
        return found

    def link(self, plan: LaunchPlan) -> LaunchPlan:
        """`plan`, with this module's kernels."""
        return replace(plan, kernels=self.kernels(), code_checksum=checksum(self._code))

    def rewritten(self, identifier: bytes, rewrite: Callable[[bytes], bytes]) -> bytes:
        """The module, with what `rewrite` makes of each executable of that format. The new ones go at its end."""
        code = bytearray(self._data)
        for segment, start, size in self._holders(identifier):
            if not (offset := segment.position(_EXTERNAL_DATA_OFFSET)):
                raise ValueError("an executable has no offset")
            executable = rewrite(bytes(self._data[start : start + size]))
            code += bytes(-len(code) % _ALIGNMENT)
            _LONG.pack_into(code, offset, len(code) - self._segments)
            _LONG.pack_into(code, segment.position(_EXTERNAL_DATA_LENGTH), len(executable))
            code += executable
        return bytes(code)

    def _exports(self, identifier: bytes, exports: int, modules: int) -> Iterator[tuple["Table", tuple[int, int]]]:
        """Each kernel's table and its image, from the fields `exports` and `modules` of the executables."""
        for executable in self._executables(identifier):
            images = [module.vector(_IMAGE) for module in executable.tables(modules)]
            for export in executable.tables(exports):
                (ordinal,) = export.scalars(_MODULE_ORDINAL, _SIZE)
                if ordinal >= len(images):
                    raise ValueError("a kernel has no image")
                yield export, images[ordinal]

    def _executables(self, identifier: bytes) -> Iterator["Table"]:
        return (Table(self._data, start + _EXECUTABLE.size) for _, start, _ in self._holders(identifier))

    def _holders(self, identifier: bytes) -> Iterator[tuple["Table", int, int]]:
        """Each segment that holds an executable of that format, with the start and the size of its data."""
        for segment in self._root.tables(_RODATA_SEGMENTS):
            if (size := segment.scalars(_EXTERNAL_DATA_LENGTH, _LONG)[0]) > _EXECUTABLE.size:
                start = self._segments + segment.scalars(_EXTERNAL_DATA_OFFSET, _LONG)[0]
                if _read(_EXECUTABLE, self._data, start) == (identifier,):
                    yield segment, start, size


class Table:
    """A table of a FlatBuffer. A field that it leaves out is zero, or empty."""

    def __init__(self, data: memoryview, reference: int):
        self._data, self._start = data, reference + _read(_SIZE, data, reference)[0]
        self._vtable = self._start - _read(_BACK, data, self._start)[0]

    def scalars(self, field: int, layout: struct.Struct) -> tuple[int, ...]:
        at = self.position(field)
        return _read(layout, self._data, at) if at else layout.unpack(bytes(layout.size))

    def vector(self, field: int) -> tuple[int, int]:
        """Where its elements start, and how many there are."""
        if not (at := self.position(field)):
            return 0, 0
        start = at + _read(_SIZE, self._data, at)[0]
        return start + _SIZE.size, _read(_SIZE, self._data, start)[0]

    def text(self, field: int) -> str:
        start, size = self.vector(field)
        return str(self._data[start : start + size], "utf-8")

    def table(self, field: int) -> "Table":
        if not (at := self.position(field)):
            raise ValueError("a table is missing")
        return Table(self._data, at)

    def tables(self, field: int) -> Iterator["Table"]:
        start, count = self.vector(field)
        return (Table(self._data, start + _SIZE.size * n) for n in range(count))

    def position(self, field: int) -> int:
        """Where the field is, or 0 if it is left out."""
        slot = _SHORT.size * (2 + field)  # after the sizes of the vtable and of the table
        if slot >= _read(_SHORT, self._data, self._vtable)[0]:
            return 0
        offset: int = _read(_SHORT, self._data, self._vtable + slot)[0]
        return offset and self._start + offset


def repoint(buffer: bytearray, reference: int, data: bytes) -> None:
    """Append a string or a vector of bytes to a FlatBuffer, in place of the one that `reference` leads to."""
    buffer += bytes(-len(buffer) % _SIZE.size)
    _SIZE.pack_into(buffer, reference, len(buffer) - reference)
    buffer += _SIZE.pack(len(data)) + data + b"\0"


def _read(layout: struct.Struct, data: memoryview, at: int) -> tuple[Any, ...]:
    if not 0 <= at <= len(data) - layout.size:
        raise ValueError("it points outside itself")
    return layout.unpack_from(data, at)
