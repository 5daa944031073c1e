"""A device's memory, by address. An address is the number of an allocation, above an offset into it.

Since commands run in order, memory that is freed can be used again at once. It is given back to the driver only when
the queue has ended. Everything here needs the queue's lock.
"""

import itertools
from collections import Counter, defaultdict
from ctypes import byref
from dataclasses import dataclass

from anychip.core.sizes import power_of_two, round_up
from anychip.runtime.buffer_growth import KEPT
from anychip.targets.vulkan import structs
from anychip.targets.vulkan.loader import VulkanError, created, vk
from anychip.targets.vulkan.queue import Queue

_OFFSET_BITS = 40
_USAGE = 0x1 | 0x2 | 0x20  # copies from it, copies to it, and shaders' storage
_MIN_SIZE, _MAX_SLOT, _SLAB = 256, 1 << 18, 1 << 21  # small buffers share slabs, since drivers limit allocations


@dataclass(frozen=True)
class Allocation:
    """One of the driver's buffers, with memory of its own."""

    buffer: int
    memory: int
    size: int


class Allocator:
    """The allocator of the device's own memory."""

    def __init__(self, queue: Queue):
        self._queue, self._numbers = queue, itertools.count()
        self._types = {on_host: queue.physical.memory_types(on_host) for on_host in (False, True)}
        self._allocations: dict[int, Allocation] = {}
        self._slots = defaultdict[int, list[int]](list)  # the free addresses in slabs, by size
        self._cached: dict[int, int] = {}  # the sizes of larger ones, by address, the oldest first
        self._new(_MIN_SIZE)  # at address 0, for bindings that have no bytes

    def allocate(self, size: int) -> tuple[int, int]:
        """An address, and the bytes there, which `free` needs."""
        if size <= _MAX_SLOT:
            if not (slots := self._slots[size := power_of_two(max(size, _MIN_SIZE))]):
                start = self._new(_SLAB)
                slots += range(start, start + _SLAB, size)
            return slots.pop(), size
        for address, cached in self._cached.items():
            if size <= cached <= size + size // 4:
                return address, self._cached.pop(address)
        return self._new(size := round_up(size, _MIN_SIZE)), size

    def free(self, address: int, size: int) -> None:
        if size <= _MAX_SLOT:
            self._slots[size].append(address)
        elif size > KEPT:
            self._discard(address)
        else:
            self._cached[address] = size
            self._shrink(KEPT)

    def trim(self) -> None:
        """Give back all that is free."""
        self._queue.drain()
        for size, slots in self._slots.items():
            free = Counter(address >> _OFFSET_BITS for address in slots)
            empty = {number for number, count in free.items() if count * size == _SLAB}
            slots[:] = [address for address in slots if address >> _OFFSET_BITS not in empty]
            for number in empty:
                self._destroy(self._allocations.pop(number))
        self._shrink(0)

    def _shrink(self, kept: int) -> None:
        while sum(self._cached.values()) > kept:
            del self._cached[address := next(iter(self._cached))]
            self._discard(address)

    def locate(self, address: int) -> tuple[Allocation, int]:
        return self._allocations[address >> _OFFSET_BITS], address & (1 << _OFFSET_BITS) - 1

    def create(self, size: int, on_host: bool) -> Allocation:
        device, needs = self._queue.device, structs.MemoryRequirements()
        buffer = self._queue.create(vk.CreateBuffer, structs.BufferCreateInfo(size=size, usage=_USAGE))
        try:
            vk.GetBufferMemoryRequirements(device, buffer, byref(needs))
            kind = next(number for number in self._types[on_host] if needs.memoryTypeBits >> number & 1)
            request = structs.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
            memory = created(vk.AllocateMemory, device, byref(request), None)
        except BaseException:
            vk.DestroyBuffer(device, buffer, None)
            raise
        vk.BindBufferMemory(device, buffer, memory, 0)
        return Allocation(buffer, memory, size)

    def _new(self, size: int) -> int:
        try:
            allocation = self.create(size, on_host=False)
        except VulkanError as error:
            if not error.is_out_of_memory:
                raise
            self.trim()
            allocation = self.create(size, on_host=False)
        self._allocations[number := next(self._numbers)] = allocation
        return number << _OFFSET_BITS

    def _discard(self, address: int) -> None:
        self._queue.drain()
        self._destroy(self._allocations.pop(address >> _OFFSET_BITS))

    def _destroy(self, allocation: Allocation) -> None:
        vk.DestroyBuffer(self._queue.device, allocation.buffer, None)
        vk.FreeMemory(self._queue.device, allocation.memory, None)
