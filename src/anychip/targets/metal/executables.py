"""The Metal source in a module of IREE 3.14. The device compiles it when the module is loaded."""

import struct
from collections.abc import Callable
from functools import partial

from anychip.artifact.iree_module import IreeModule, Table, repoint
from anychip.core.dtypes import Array

FORMAT = b"MTL1"
HEADER = struct.Struct("<4sIQ48x")  # the format, its version, and the size of the FlatBuffer that follows

# The position of each field, by its table in metal_executable_def.fbs
_LIBRARIES = 1  # ExecutableDef
_SOURCE = 0  # LibraryDef
_CODE = 1  # MSLSourceDef


def with_sources(code: Array | bytes, edit: Callable[[str], str]) -> bytes:
    """The module `code`, with what `edit` makes of each shader's source."""
    return IreeModule(code).rewritten(FORMAT, partial(_edited, edit))


def sources(executable: bytes) -> list[str]:
    return [definition.text(_CODE) for definition in _source_definitions(executable)]


def _source_definitions(executable: bytes) -> list[Table]:
    return [library.table(_SOURCE) for library in Table(memoryview(executable), HEADER.size).tables(_LIBRARIES)]


def _edited(edit: Callable[[str], str], executable: bytes) -> bytes:
    edited = bytearray(executable)
    for definition in _source_definitions(executable):
        repoint(edited, definition.position(_CODE), edit(definition.text(_CODE)).encode())
    _, version, _ = HEADER.unpack_from(executable)
    HEADER.pack_into(edited, 0, FORMAT, version, len(edited) - HEADER.size)
    return bytes(edited)
