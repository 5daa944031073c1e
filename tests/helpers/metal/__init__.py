"""An emulated Metal device. It runs a module's own Metal source, which g++ compiles with fast math, as Metal would.

The module's host code runs unchanged on IREE's CPU driver, with a shared library in place of each Metal executable.
"""

import platform
import struct
from contextlib import contextmanager
from unittest import mock

from anychip.artifact.iree_module import IreeModule, Table, repoint
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.iree.opening import Driver
from anychip.targets import devices
from anychip.targets.metal import executables
from anychip.targets.metal.device import MetalDevice
from helpers.metal.translation import Pipeline, shared_library

_MAX_BINDINGS, _MAX_CONSTANTS, _MAX_THREADS = 16, 64, 1024  # IREE's Metal driver refuses a shader with more
_WORD, _TRIPLE = struct.Struct("<I"), struct.Struct("<3I")
_QUERIES = {"metal": "local*", "metal-msl-fb": f"system-elf-{platform.machine().replace('aarch64', 'arm_64')}"}

# The position of each field, by its table in IREE's schemas
_RODATA_SEGMENTS = 9  # BytecodeModuleDef
_EMBEDDED_DATA = 2  # RodataSegmentDef
_PIPELINES = 0  # ExecutableDef
_LIBRARY_ORDINAL, _THREADGROUP_SIZE, _CONSTANT_COUNT, _BINDING_FLAGS, _NAME = 0, 3, 5, 6, 8  # PipelineDef


def pipelines(code):
    """The shaders of a module."""
    found = []

    def note(executable):
        sources = executables.sources(executable)
        for table in Table(memoryview(executable), executables.HEADER.size).tables(_PIPELINES):
            (library,), (constants,) = table.scalars(_LIBRARY_ORDINAL, _WORD), table.scalars(_CONSTANT_COUNT, _WORD)
            threads, (_, bindings) = table.scalars(_THREADGROUP_SIZE, _TRIPLE), table.vector(_BINDING_FLAGS)
            found.append(Pipeline(table.text(_NAME), sources[library], threads, constants, bindings))
        return executable

    IreeModule(code).rewritten(executables.FORMAT, note)
    return tuple(found)


def _for_the_cpu_driver(code):
    """The module, asking for the CPU's driver and for shared libraries where it asked for Metal and its source."""
    start = 30 + sum(struct.unpack_from("<26xHH", code))  # after the header of the archive's first member
    (size,) = _WORD.unpack_from(code, start)
    end = start + _WORD.size + size
    head = bytearray(code[:end])
    for segment in Table(memoryview(code), start + _WORD.size).tables(_RODATA_SEGMENTS):
        at, length = segment.vector(_EMBEDDED_DATA)
        if answer := _QUERIES.get(code[at : at + length].decode("latin-1")):
            repoint(head, segment.position(_EMBEDDED_DATA), answer.encode())
    head += bytes(-(len(head) - end) % 64)  # so that the segments after it stay aligned
    _WORD.pack_into(head, start, size + len(head) - end)
    return bytes(head) + code[end:]


class _Executable(IreeExecutable):
    def __init__(self, memory, entry, module, code, weights):
        shaders = pipelines(code)
        for each in shaders:
            x, y, z = each.threads
            within = each.bindings <= _MAX_BINDINGS and each.constants <= _MAX_CONSTANTS and x * y * z <= _MAX_THREADS
            assert within, (
                f"{each.name} has {each.bindings} buffers, {each.constants} constants, {each.threads} threads"
            )
        code = IreeModule(code).rewritten(executables.FORMAT, lambda _: shared_library(shaders))
        super().__init__(memory, entry, module, _for_the_cpu_driver(code), weights)


class EmulatedMetal(MetalDevice):
    driver = Driver("local-sync")
    executable_type = _Executable


@contextmanager
def emulation():
    """Within it, the emulator is this machine's one Metal device."""
    device = EmulatedMetal("metal", 0, "Metal as C++", emulated=True)
    try:
        with mock.patch("anychip.targets.metal.device.gpus", return_value=[device]):
            devices.find.cache_clear()
            yield
    finally:
        devices.find.cache_clear()
