"""Move tensors to and from one IREE device."""

import sys
from typing import Any

import iree.runtime as rt
import numpy as np

from anychip.dtypes import NUMPY, Array, is_torch
from anychip.runtime import cuda, hardware
from anychip.runtime.devices import Device
from anychip.runtime.dlpack import DEVICE_TYPES, Capsule
from anychip.weights.recipes import as_bytes

_Type = rt.HalElementType
_ELEMENTS = {
    **{"bool": _Type.BOOL_8, "u8": _Type.UINT_8, "c64": _Type.COMPLEX_64, "bf16": _Type.BFLOAT_16},
    **{f"i{bits}": getattr(_Type, f"SINT_{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": getattr(_Type, f"FLOAT_{bits}") for bits in (16, 32, 64)},
}
_DEVICE_LOCAL = int(rt.MemoryType.DEVICE_LOCAL)
_STAGING = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_MAPPABLE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
_READ_BACK = int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED)


class Buffers:
    def __init__(self, device: Device, hal: Any):
        self.device, self._hal, self._allocator = device, hal, hal.allocator
        self.on_host = device.backend == "cpu"
        self._usage = _MAPPABLE if self.on_host else int(rt.BufferUsage.DEFAULT)
        self._dlpack_device = (DEVICE_TYPES.get(device.backend), device.ordinal)

    def upload(self, array: Array, dtype: str) -> Any:
        data = np.ascontiguousarray(array) if array.size else np.zeros(4, np.uint8)  # a GPU has no empty buffers
        buffer = self._allocator.allocate_buffer_copy(_DEVICE_LOCAL, self._usage, self._hal, data)
        return rt.HalBufferView(buffer, array.shape, _ELEMENTS[dtype])

    def share(self, array: Array, dtype: str) -> Any:
        """A view of a dense, aligned array's own memory, on a CPU. The caller keeps the array alive."""
        buffer = self._allocator.import_host_allocation(as_bytes(array), _STAGING, _MAPPABLE)
        return rt.HalBufferView(buffer, array.shape, _ELEMENTS[dtype])

    def allocate(self, size: int) -> Any:
        return self._allocator.allocate_buffer(_DEVICE_LOCAL, self._usage, size)

    def address(self, memory: Any) -> int:
        """Of a buffer or a view, on a GPU."""
        view = memory if isinstance(memory, rt.HalBufferView) else rt.HalBufferView(memory, [1], _Type.SINT_8)
        return Capsule(self._hal.create_dlpack_capsule(view, *self._dlpack_device)).address

    def trim(self) -> None:
        """Free the buffers that the device keeps for reuse."""
        self._allocator.trim()

    def download(self, view: Any, dtype: str) -> Array:
        """On a CPU, the array is the buffer itself."""
        if 0 in (shape := view.shape):
            return np.empty(shape, NUMPY[dtype])
        if self.device.backend == "cuda":
            copy = np.empty(shape, NUMPY[dtype])
            cuda.read(self.device.ordinal, Capsule(self.lend(view, dtype)).address, copy)
            return copy
        buffer = view.get_buffer() if self.on_host else self._copy(view, _STAGING, _READ_BACK)
        array: Array = np.ndarray(shape, NUMPY[dtype], buffer.map())
        return array if self.on_host else array.copy()

    def duplicate(self, view: Any) -> Any:
        return rt.HalBufferView(self._copy(view, _DEVICE_LOCAL, self._usage), view.shape, view.element_type)

    def _copy(self, view: Any, memory: int, usage: int) -> Any:
        source, done = view.get_buffer(), self._hal.create_semaphore(0)
        target = self._allocator.allocate_buffer(memory, usage, source.byte_length())
        self._hal.queue_copy(source, target, [], [(done, 1)])
        done.wait(1)
        return target

    def synchronize(self) -> None:
        """Wait for every stream of this GPU."""
        if self.device.backend == "cuda":
            cuda.synchronize(self.device.ordinal)
        else:
            hardware.synchronize_rocm()

    def holds(self, tensor: Any) -> bool:
        """Whether `tensor` is another library's, on this GPU."""
        if is_torch(tensor):  # the same answer as below, several times sooner
            backend = "rocm" if sys.modules["torch"].version.hip else "cuda"
            return bool(tensor.is_cuda and (backend, tensor.get_device()) == (self.device.backend, self.device.ordinal))
        return hasattr(tensor, "__dlpack_device__") and tuple(tensor.__dlpack_device__()) == self._dlpack_device

    def borrow(self, capsule: Any) -> Any:
        """A view of the memory behind a DLPack capsule, which must be dense and aligned."""
        return self._hal.from_dlpack_capsule(capsule)

    def lend(self, view: Any, dtype: str) -> Any:
        """A DLPack capsule over the view's memory."""
        if dtype == "u8":  # IREE's integers have no sign, and it exports them as signed
            view = rt.HalBufferView(view.get_buffer(), view.shape, _ELEMENTS[dtype])
        return self._hal.create_dlpack_capsule(view, *self._dlpack_device)
