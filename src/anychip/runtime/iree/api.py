"""IREE's runtime bindings, with types. The classes are protocols and the functions IREE's own, so they are free."""

import functools
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, TypeVar

import iree.runtime as rt
from iree.runtime import _binding, version

from anychip.core.dtypes import Array

T = TypeVar("T")

RELEASE: str = version.VERSION.partition("rc")[0]  # a release keeps the name of the candidate that it was

_binding.disable_leak_checker()  # devices are kept until exit, since results may point into their memory


class HalBuffer(Protocol):
    def byte_length(self) -> int: ...
    def map(self) -> memoryview: ...


class HalBufferView(Protocol):
    shape: list[int]
    element_type: int

    def get_buffer(self) -> HalBuffer: ...


class HalSemaphore(Protocol):
    def query(self) -> int: ...
    def wait(self, value: int, /) -> None: ...


class HalFence(Protocol):
    def wait(self) -> None: ...


class VmRef(Protocol):
    """A reference to any of the VM's objects, or to none."""

    def deref(self, kind: Callable[..., T], optional: bool = False) -> T: ...


Timepoint = tuple[HalSemaphore, int]
Reference = HalBuffer | HalBufferView | HalFence | VmRef


class HalAllocator(Protocol):
    def allocate_buffer(self, memory: int, usage: int, size: int, /) -> HalBuffer: ...
    def allocate_buffer_copy(self, memory: int, usage: int, device: "HalDevice", data: Array, /) -> HalBuffer: ...
    def import_host_allocation(self, data: Array, memory: int, usage: int, /) -> HalBuffer: ...
    def trim(self) -> None: ...


class HalDevice(Protocol):
    allocator: HalAllocator

    def create_semaphore(self, value: int, /) -> HalSemaphore: ...
    def queue_copy(
        self, source: HalBuffer, target: HalBuffer, waits: list[Timepoint], signals: list[Timepoint], /
    ) -> None: ...
    def create_dlpack_capsule(self, view: HalBufferView, device_type: int, ordinal: int, /) -> object: ...
    def from_dlpack_capsule(self, capsule: object, /) -> HalBufferView: ...


class HalDriver(Protocol):
    def query_available_devices(self) -> list[dict[str, Any]]: ...
    def dump_device_info(self, device_id: int, /) -> str: ...
    def create_device(self, info: dict[str, Any], /, allocators: list[str] | None) -> HalDevice: ...


class VmFunction(Protocol):
    reflection: Mapping[str, Any]


class VmModule(Protocol):
    def lookup_function(self, name: str, /) -> VmFunction | None: ...


class VmVariantList(Protocol):
    ref: VmRef

    def __len__(self) -> int: ...
    def push_ref(self, reference: Reference, /) -> None: ...
    def push_int(self, number: int, /) -> None: ...
    def get_variant(self, position: int, /) -> int: ...
    def get_as_ref(self, position: int, /) -> VmRef: ...
    def get_as_list(self, position: int, /) -> "VmVariantList": ...
    def get_as_object(self, position: int, kind: Callable[..., T], /) -> T: ...


class VmContext(Protocol):
    def invoke(self, function: VmFunction, arguments: VmVariantList, results: VmVariantList, /) -> None: ...


class VmInstance(Protocol):
    pass


class PyModuleInterface(Protocol):
    def export(self, name: str, convention: str, function: Callable[..., object], /) -> None: ...
    def create(self) -> VmModule: ...


class ParameterIndex(Protocol):
    def add_buffer(self, key: str, data: Array, /) -> None: ...
    def create_provider(self, scope: str) -> object: ...
    def create_archive_file(self, path: str, /) -> None: ...


new_view: Callable[[HalBuffer, Sequence[int], int], HalBufferView] = rt.HalBufferView
new_fence: Callable[[int], HalFence] = rt.HalFence
fence_at: Callable[[HalSemaphore, int], HalFence] = rt.HalFence.create_at
new_list: Callable[[int], VmVariantList] = rt.VmVariantList
instance: Callable[[], VmInstance] = functools.cache(rt.VmInstance)
new_context: Callable[[VmInstance, list[VmModule]], VmContext] = rt.VmContext
new_index: Callable[[], ParameterIndex] = rt.ParameterIndex
new_driver: Callable[[str], HalDriver] = _binding.create_hal_driver
bytecode_module: Callable[[VmInstance, Array | bytes], VmModule] = rt.VmModule.copy_buffer
hal_module: Callable[[VmInstance, HalDevice], VmModule] = rt.create_hal_module
parameters_module: Callable[[VmInstance, object], VmModule] = rt.create_io_parameters_module
python_module: Callable[[str, Callable[[PyModuleInterface], object]], PyModuleInterface] = rt.PyModuleInterface
driver_names: Callable[[], list[str]] = rt.HalDriver.query
parse_flags: Callable[..., None] = rt.flags.parse_flags

# The types whose objects keep a device's memory.
MEMORY_HOLDERS: frozenset[type] = frozenset(
    {rt.HalBuffer, rt.HalBufferView, rt.HalFence, rt.HalSemaphore, rt.MappedMemory, rt.VmVariantList}
)

_Memory, _Usage, _Type = rt.MemoryType, rt.BufferUsage, rt.HalElementType
DEVICE_LOCAL, HOST_VISIBLE = int(_Memory.DEVICE_LOCAL), int(_Memory.HOST_VISIBLE)
STAGING = int(_Memory.HOST_LOCAL | _Memory.DEVICE_VISIBLE)
DEFAULT_USAGE, MAPPABLE = int(_Usage.DEFAULT), int(_Usage.DEFAULT | _Usage.MAPPING)
READ_BACK, EXPORTED = int(_Usage.TRANSFER_TARGET | _Usage.MAPPING_SCOPED), int(_Usage.SHARING_EXPORT)
ELEMENT_TYPES: dict[str, int] = {
    **{"bool": _Type.BOOL_8, "u8": _Type.UINT_8, "c64": _Type.COMPLEX_64, "bf16": _Type.BFLOAT_16},
    **{f"i{bits}": getattr(_Type, f"SINT_{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": getattr(_Type, f"FLOAT_{bits}") for bits in (16, 32, 64)},
}


def list_of(values: Sequence[Reference | int]) -> VmVariantList:
    made = new_list(len(values))
    for value in values:
        if isinstance(value, int):
            made.push_int(value)
        else:
            made.push_ref(value)
    return made


def buffer_at(values: VmVariantList, position: int) -> HalBuffer:
    buffer: HalBuffer = values.get_as_object(position, rt.HalBuffer)
    return buffer


def bytes_of(reference: VmRef) -> bytes:
    """The contents of one of the VM's own buffers."""
    return bytes(memoryview(reference.deref(rt.VmBuffer)))


def buffer_of(data: bytes) -> VmRef:
    memoryview(buffer := rt.VmBuffer(len(data), 8))[:] = data
    reference: VmRef = buffer.ref
    return reference


def pass_on(wait: VmRef, signal: VmRef) -> None:
    """Signal one fence once another has been. Either may be none."""
    if (before := wait.deref(rt.HalFence, True)) is not None:
        before.wait()
    if (after := signal.deref(rt.HalFence, True)) is not None:
        after.signal()


def tool(name: str) -> Path:
    """One of the command-line programs that come with the runtime."""
    return Path(*import_module("iree._runtime_libs").__path__, name)
