"""Move tensors to and from one IREE device."""

import sys
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from anychip.dtypes import NUMPY, Array
from anychip.runtime.devices import Device
from anychip.weights.layouts import ALIGNMENT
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
_DLPACK_DEVICES = {"cuda": 2, "rocm": 10}


class Buffers:
    def __init__(self, device: Device, hal: Any):
        self._device, self._hal, self._allocator = device, hal, hal.allocator
        self._on_host = device.backend == "cpu"
        self._usage = _MAPPABLE if self._on_host else int(rt.BufferUsage.DEFAULT)

    def upload(self, array: Array, dtype: str) -> Any:
        data = as_bytes(array) if array.size else np.zeros(4, np.uint8)  # a GPU has no empty buffers
        buffer = self._allocator.allocate_buffer_copy(_DEVICE_LOCAL, self._usage, self._hal, data)
        return rt.HalBufferView(buffer, array.shape, _ELEMENTS[dtype])

    def download(self, view: Any, dtype: str) -> Array:
        """On a CPU, the array is the buffer itself."""
        shape, size = view.shape, view.byte_length
        if not size:
            return np.empty(shape, NUMPY[dtype])
        buffer = view.get_buffer()
        if not self._on_host:
            usage = int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED)
            staging = self._allocator.allocate_buffer(_STAGING, usage, buffer.byte_length())
            done = self._hal.create_semaphore(0)
            self._hal.queue_copy(buffer, staging, [], [(done, 1)])
            done.wait(1)
            buffer = staging
        array: Array = buffer.map().asarray((size,), np.dtype(np.uint8)).view(NUMPY[dtype]).reshape(shape)
        return array if self._on_host else array.copy()

    def shares_memory_with(self, tensor: Any) -> bool:
        """Whether the torch tensor is on this GPU."""
        on_gpu = tensor.is_cuda and self._device.backend == ("rocm" if sys.modules["torch"].version.hip else "cuda")
        return bool(on_gpu and tensor.device.index == self._device.ordinal)

    def borrow(self, tensor: Any) -> Any:
        """A view of a torch tensor's memory. Kernels take every buffer to be dense and aligned."""
        torch = sys.modules["torch"]
        if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        return self._hal.from_dlpack_capsule(torch.utils.dlpack.to_dlpack(tensor.detach()))

    def lend(self, view: Any, dtype: str) -> Any:
        """A torch tensor over the view's memory."""
        torch = sys.modules["torch"]
        if not view.byte_length:
            return torch.empty(view.shape, dtype=getattr(torch, NUMPY[dtype].name), device=self._device.ordinal)
        typed = rt.HalBufferView(view.get_buffer(), view.shape, _ELEMENTS[dtype])  # IREE's integers have no sign
        capsule = self._hal.create_dlpack_capsule(typed, _DLPACK_DEVICES[self._device.backend], self._device.ordinal)
        return torch.utils.dlpack.from_dlpack(capsule)


def unshared(results: Sequence[Any], borrowed: Sequence[Any], everything: bool) -> list[Any]:
    """Copy the arrays or torch tensors among `results` that overlap an earlier one or one of `borrowed`."""
    if len(results) + len(borrowed) < 2 and not everything:
        return list(results)
    taken, kept = [_extent(tensor) for tensor in borrowed], []
    for result in results:
        start, end = extent = _extent(result)
        if everything or any(start < other_end and other_start < end for other_start, other_end in taken):
            result = result.copy() if isinstance(result, np.ndarray) else result.clone()
        taken.append(extent)
        kept.append(result)
    return kept


def _extent(tensor: Any) -> tuple[int, int]:
    start = tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr()
    return start, start + tensor.nbytes
