"""Tensors in a device's own memory. They come and go through one staging buffer, so the host never maps them."""

import ctypes
import math
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref
from functools import partial

import numpy as np

from anychip.core.dtypes import NUMPY, Array, as_bytes
from anychip.core.sizes import round_up
from anychip.runtime.device import Device, Memory
from anychip.targets.vulkan import structs
from anychip.targets.vulkan.allocator import Allocator
from anychip.targets.vulkan.loader import created, vk
from anychip.targets.vulkan.queue import Queue, barrier, barrier_for_host

_STAGING = 1 << 25  # bytes


class VulkanBuffer:
    """A tensor. Its memory is freed with it."""

    def __init__(self, memory: "VulkanMemory", shape: Sequence[int], size: int):
        with memory.queue.lock:
            self.address, room = memory.allocator.allocate(size)
        self.shape, self.size = shape, size
        self.source: Array | None = None  # of a weight, which is known by the `id` of this
        weakref.finalize(self, memory.queue.release, partial(memory.allocator.free, self.address, room)).atexit = False


class VulkanMemory(Memory[VulkanBuffer]):
    """The memory of a device that anychip drives itself. The methods that take addresses only queue their copies."""

    def __init__(self, device: Device, queue: Queue):
        self.device, self.queue = device, queue
        self._weights = weakref.WeakValueDictionary[int, VulkanBuffer]()
        with queue.lock:
            self.allocator = Allocator(queue)
            self._staging = self.allocator.create(_STAGING, on_host=True)
        self._mapped, self._used = created(vk.MapMemory, queue.device, self._staging.memory, 0, _STAGING, 0), 0

    def allocate(self, shape: Sequence[int], dtype: str) -> VulkanBuffer:
        return VulkanBuffer(self, shape, math.prod(shape) * NUMPY[dtype].itemsize)

    def upload(self, array: Array, dtype: str) -> VulkanBuffer:
        self.device.check_size(array.nbytes, "An input")
        self.write((buffer := self.allocate(array.shape, dtype)).address, array)
        return buffer

    def weight(self, array: Array) -> VulkanBuffer:
        """A weight's buffer, which all modules that are given this array share."""
        if (buffer := self._weights.get(id(array))) is None:
            buffer = self.upload(as_bytes(array), "u8")
            buffer.source, self._weights[id(array)] = array, buffer
        return buffer

    def download(self, buffer: VulkanBuffer, dtype: str) -> Array:
        self.read(array := np.empty(buffer.shape, NUMPY[dtype]), buffer.address)
        self.queue.synchronize()
        return array

    def lasting(self, shape: list[int], dtype: str, zeros: bool) -> VulkanBuffer:
        buffer = self.allocate(shape, dtype)
        if zeros and buffer.size:
            with self.queue.lock:
                allocation, offset = self.allocator.locate(buffer.address)
                barrier(commands := self.queue.commands())
                vk.CmdFillBuffer(commands, allocation.buffer, offset, round_up(buffer.size, 4), 0)
        return buffer

    def duplicate(self, buffer: VulkanBuffer, dtype: str) -> VulkanBuffer:
        self.copy((copy := self.allocate(buffer.shape, dtype)).address, buffer.address, buffer.size)
        return copy

    def trim(self) -> None:
        with self.queue.lock:
            self.allocator.trim()

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            with self.queue.lock:
                self.record_copy(self.queue.commands(), target, source, size)

    def record_copy(self, commands: int, target: int, source: int, size: int) -> None:
        (into, end), (origin, start) = map(self.allocator.locate, (target, source))
        _copy(commands, into.buffer, end, origin.buffer, start, size)

    def write(self, target: int, array: Array) -> None:
        data = np.ascontiguousarray(array)
        with self.queue.lock:
            allocation, offset = self.allocator.locate(target)
            for start, place, size in self._pieces(data.nbytes):
                ctypes.memmove(self._mapped + place, data.ctypes.data + start, size)
                _copy(self.queue.commands(), allocation.buffer, offset + start, self._staging.buffer, place, size)

    def read(self, array: Array, source: int) -> None:
        """Copy into a dense array, which has its values once the queue has been waited for."""

        def land(start: int, place: int, size: int) -> None:
            ctypes.memmove(array.ctypes.data + start, self._mapped + place, size)

        with self.queue.lock:
            allocation, offset = self.allocator.locate(source)
            for start, place, size in self._pieces(array.nbytes):
                _copy(self.queue.commands(), self._staging.buffer, place, allocation.buffer, offset + start, size)
                barrier_for_host(self.queue.commands())
                self.queue.land(partial(land, start, place, size))

    def _pieces(self, total: int) -> Iterator[tuple[int, int, int]]:
        """The start of each piece of a copy, its place in the staging buffer, and its bytes."""
        for start in range(0, total, _STAGING):
            size = min(total - start, _STAGING)
            if self._used + size > _STAGING:
                self.queue.drain()
                self._used = 0
            place, self._used = self._used, round_up(self._used + size, 64)
            yield start, place, size


def _copy(commands: int, target: int, end: int, source: int, start: int, size: int) -> None:
    barrier(commands)
    vk.CmdCopyBuffer(commands, source, target, 1, byref(structs.BufferCopy(start, end, size)))
