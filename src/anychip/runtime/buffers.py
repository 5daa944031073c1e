"""Move tensors to and from one IREE device."""

import math
import sys
from typing import Any

import iree.runtime as rt
import numpy as np

from anychip.core.dtypes import NUMPY, Array, as_bytes, is_torch
from anychip.runtime import cuda, exits, hardware
from anychip.runtime.devices import Device
from anychip.runtime.dlpack import DEVICE_TYPES, Capsule
from anychip.runtime.opening import CACHING
from anychip.runtime.staging import DEVICE_LOCAL, MAPPABLE, STAGING, Stager

_Type = rt.HalElementType
_ELEMENTS = {
    **{"bool": _Type.BOOL_8, "u8": _Type.UINT_8, "c64": _Type.COMPLEX_64, "bf16": _Type.BFLOAT_16},
    **{f"i{bits}": getattr(_Type, f"SINT_{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": getattr(_Type, f"FLOAT_{bits}") for bits in (16, 32, 64)},
}


class Buffers:
    def __init__(self, device: Device, hal: Any):
        self.device, self._hal, self._allocator = device, hal, hal.allocator
        self._stager = Stager(hal)
        self.on_host = device.backend == "cpu"
        self._usage = MAPPABLE if self.on_host else int(rt.BufferUsage.DEFAULT)
        self._lasting_usage = self._usage | (int(rt.BufferUsage.SHARING_EXPORT) if device.backend in CACHING else 0)
        self._dlpack_device = (DEVICE_TYPES.get(device.backend), device.ordinal)
        exits.empty_first(self, device.backend)

    def upload(self, array: Array, dtype: str) -> Any:
        self.device.check_size(array.nbytes, "An input")
        data = np.ascontiguousarray(array) if array.size else np.zeros(4, np.uint8)  # a GPU has no empty buffers
        if self.device.backend == "vulkan":
            buffer = self._stager.upload(data)
        else:
            buffer = self._allocator.allocate_buffer_copy(DEVICE_LOCAL, self._usage, self._hal, data)
        return rt.HalBufferView(buffer, array.shape, _ELEMENTS[dtype])

    def share(self, array: Array, dtype: str) -> Any:
        """A view of a dense, aligned array's own memory, on a CPU. The caller keeps the array alive."""
        buffer = self._allocator.import_host_allocation(as_bytes(array), STAGING, MAPPABLE)
        return rt.HalBufferView(buffer, array.shape, _ELEMENTS[dtype])

    def allocate(self, size: int) -> Any:
        return self._allocator.allocate_buffer(DEVICE_LOCAL, self._usage, size)

    def allocate_lasting(self, size: int) -> Any:
        """Outside the device's cache of buffers, whose limit counts those in use too."""
        return self._allocator.allocate_buffer(DEVICE_LOCAL, self._lasting_usage, size)

    def blank(self, shape: list[int], dtype: str) -> Any:
        return rt.HalBufferView(self.allocate(math.prod(shape) * NUMPY[dtype].itemsize), shape, _ELEMENTS[dtype])

    def lasting(self, shape: list[int], dtype: str, zeros: bool) -> Any:
        """As `allocate_lasting`."""
        size = math.prod(shape) * NUMPY[dtype].itemsize
        if not zeros:
            buffer = self.allocate_lasting(size)
        elif self.device.backend in CACHING:
            data = np.zeros(size, np.uint8)
            buffer = self._allocator.allocate_buffer_copy(DEVICE_LOCAL, self._lasting_usage, self._hal, data)
        else:
            return self.upload(np.zeros(shape, NUMPY[dtype]), dtype)
        return rt.HalBufferView(buffer, shape, _ELEMENTS[dtype])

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
        if not self.on_host:
            self.device.check_size(view.get_buffer().byte_length(), "A result")
            return self._stager.download(view.get_buffer(), shape, NUMPY[dtype])
        array: Array = np.ndarray(shape, NUMPY[dtype], view.get_buffer().map())
        return array

    def duplicate(self, view: Any) -> Any:
        source = view.get_buffer()
        return rt.HalBufferView(
            self._stager.copy(source, self.allocate(source.byte_length())), view.shape, view.element_type
        )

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
