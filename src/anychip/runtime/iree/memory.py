"""Move tensors to and from one of IREE's devices."""

import math
import sys
from typing import Any

import numpy as np

from anychip.core.dtypes import NUMPY, Array, is_torch
from anychip.runtime.device import Memory
from anychip.runtime.interop import dlpack
from anychip.runtime.iree import api
from anychip.runtime.iree.api import DEVICE_LOCAL, ELEMENT_TYPES, HalBuffer, HalBufferView, new_view
from anychip.runtime.iree.opening import OpenDevice
from anychip.runtime.iree.staging import Stager


class IreeMemory(Memory[HalBufferView]):
    """The memory of an IREE device."""

    def __init__(self, opened: OpenDevice):
        self.opened, self.device = opened, opened.device
        self._hal, self._allocator, self._stager = opened.hal, opened.hal.allocator, Stager(opened.hal)
        self._usage = api.MAPPABLE if self.mapped else api.DEFAULT_USAGE
        self._lasting_usage = self._usage | (api.EXPORTED if opened.driver.allocators else 0)
        self._dlpack_device = opened.driver.dlpack_type, self.device.ordinal
        self.device.track(self)

    def upload(self, array: Array, dtype: str) -> HalBufferView:
        self.device.check_size(array.nbytes, "An input")
        data = np.ascontiguousarray(array) if array.size else np.zeros(4, np.uint8)  # a GPU has no empty buffers
        return new_view(self._copy_in(data), array.shape, ELEMENT_TYPES[dtype])

    def _copy_in(self, data: Array) -> HalBuffer:
        return self._allocator.allocate_buffer_copy(DEVICE_LOCAL, self._usage, self._hal, data)

    def download(self, buffer: HalBufferView, dtype: str) -> Array:
        if 0 in (shape := buffer.shape):
            return np.empty(shape, NUMPY[dtype])
        return self._copy_out(buffer, shape, dtype)

    def _copy_out(self, view: HalBufferView, shape: list[int], dtype: str) -> Array:
        self.device.check_size(view.get_buffer().byte_length(), "A result")
        return self._stager.download(view.get_buffer(), shape, NUMPY[dtype])

    def allocate(self, size: int) -> HalBuffer:
        return self._allocator.allocate_buffer(DEVICE_LOCAL, self._usage, size)

    def allocate_lasting(self, size: int) -> HalBuffer:
        """A buffer outside the device's cache of buffers, whose limit counts those in use too."""
        return self._allocator.allocate_buffer(DEVICE_LOCAL, self._lasting_usage, size)

    def lasting(self, shape: list[int], dtype: str, zeros: bool) -> HalBufferView:
        size = math.prod(shape) * NUMPY[dtype].itemsize
        if not zeros:
            buffer = self.allocate_lasting(size or 4)  # a GPU has no empty buffers
        elif self.opened.driver.allocators:
            data = np.zeros(size, np.uint8)
            buffer = self._allocator.allocate_buffer_copy(DEVICE_LOCAL, self._lasting_usage, self._hal, data)
        else:
            return super().lasting(shape, dtype, zeros)
        return new_view(buffer, shape, ELEMENT_TYPES[dtype])

    def duplicate(self, buffer: HalBufferView, dtype: str) -> HalBufferView:
        source = buffer.get_buffer()
        copy = self._stager.copy(source, self.allocate(source.byte_length()))
        return new_view(copy, buffer.shape, buffer.element_type)

    def trim(self) -> None:
        self._allocator.trim()

    def shares_buffers_with(self, other: Memory[Any]) -> bool:
        return isinstance(other, IreeMemory) and other.opened is self.opened

    def address(self, view: HalBufferView) -> int:
        """A tensor's address, on a device that has a `dlpack_type`."""
        return dlpack.Capsule(self._hal.create_dlpack_capsule(view, *self._dlpack_device)).address

    def holds(self, tensor: Any) -> bool:
        if is_torch(tensor):  # the same answer as below, several times sooner
            kind = dlpack.ROCM if sys.modules["torch"].version.hip else dlpack.CUDA
            return bool(tensor.is_cuda and (kind, tensor.get_device()) == self._dlpack_device)
        return hasattr(tensor, "__dlpack_device__") and tuple(tensor.__dlpack_device__()) == self._dlpack_device

    def borrow(self, capsule: object) -> HalBufferView:
        return self._hal.from_dlpack_capsule(capsule)

    def lend(self, buffer: HalBufferView, dtype: str) -> object:
        if dtype == "u8":  # IREE's integers have no sign, and it exports them as signed
            buffer = new_view(buffer.get_buffer(), buffer.shape, ELEMENT_TYPES[dtype])
        return self._hal.create_dlpack_capsule(buffer, *self._dlpack_device)
