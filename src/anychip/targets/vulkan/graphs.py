"""A series of commands as one command buffer, which is recorded once and submitted for each call."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from ctypes import addressof, byref, c_uint32, c_uint64, c_void_p
from functools import partial
from itertools import pairwise

from anychip.artifact.launch_plan import Command, Copy, Launch, Place
from anychip.core.sizes import round_up
from anychip.errors import DeviceError
from anychip.targets.vulkan import structs
from anychip.targets.vulkan.loader import vk
from anychip.targets.vulkan.memory import VulkanMemory
from anychip.targets.vulkan.physical import COMPUTE_STAGE
from anychip.targets.vulkan.pipelines import STORAGE_BUFFER, Pipeline
from anychip.targets.vulkan.queue import barrier

_COMPUTE, _TIMESTAMPS, _BOTTOM_OF_PIPE, _WIDE_RESULTS = 1, 2, 0x2000, 1


class Graph:
    """A `replay.Graph`. Its descriptors hold the addresses, so it is recorded again if those change."""

    def __init__(
        self,
        memory: VulkanMemory,
        pipelines: Mapping[str, Pipeline],
        commands: Sequence[Command],
        addresses: list[int],
        timed: bool,
    ):
        if timed and not memory.queue.timestamp_bits:
            raise DeviceError(f"{memory.device} cannot time its kernels. Pass another --device.")
        self._memory, self._queue, self._pipelines = memory, memory.queue, pipelines
        self._commands, self._addresses, self._timed = commands, addresses, timed
        self._recorded = 0
        self._discard: Callable[[], object] = lambda: None

    def bind(self, addresses: list[int]) -> None:
        if addresses != self._addresses[: len(addresses)]:
            self._addresses[: len(addresses)], self._recorded = addresses, 0
            self._discard()

    def launch(self, stream: int) -> None:
        with self._queue.lock:
            if not self._recorded:
                with ExitStack() as objects:
                    commands = self._record(objects)
                    finalizer = weakref.finalize(
                        self, self._queue.release, partial(self._queue.after, objects.pop_all().close)
                    )
                finalizer.atexit = False
                self._recorded, self._discard = commands, finalizer
            self._queue.enqueue(self._recorded)

    def timings(self) -> list[tuple[str, float]]:
        ticks, queue = (c_uint64 * (len(self._commands) + 1))(), self._queue
        vk.GetQueryPoolResults(queue.device, self._queries, 0, len(ticks), 8 * len(ticks), ticks, 8, _WIDE_RESULTS)
        period, wrap = queue.physical.limits.timestampPeriod / 1e6, 1 << queue.timestamp_bits
        names = [each.kernel if isinstance(each, Launch) else type(each).__name__.lower() for each in self._commands]
        return [
            (name, (end - start) % wrap * period) for name, (start, end) in zip(names, pairwise(ticks), strict=True)
        ]

    def _address(self, place: Place) -> int:
        return self._addresses[place.buffer] + place.offsets[0]

    def _record(self, objects: ExitStack) -> int:
        """The command buffer. `objects` gets what destroys it and its parts."""
        queue, sets = self._queue, iter(self._descriptor_sets(objects))
        objects.callback(queue.free, commands := queue.begin(reusable=True))
        if self._timed:
            request = structs.QueryPoolCreateInfo(queryType=_TIMESTAMPS, queryCount=len(self._commands) + 1)
            self._queries = queue.create(vk.CreateQueryPool, request)
            objects.callback(vk.DestroyQueryPool, queue.device, self._queries, None)
            vk.CmdResetQueryPool(commands, self._queries, 0, request.queryCount)
            vk.CmdWriteTimestamp(commands, _BOTTOM_OF_PIPE, self._queries, 0)
        for number, command in enumerate(self._commands, 1):
            if isinstance(command, Launch):
                self._dispatch(commands, command, next(sets))
            elif isinstance(command, Copy):
                places = map(self._address, (command.target, command.source))
                self._memory.record_copy(commands, next(places), next(places), command.size)
            else:
                self._fill(commands, self._address(command.target), command.size, command.pattern)
            if self._timed:
                vk.CmdWriteTimestamp(commands, _BOTTOM_OF_PIPE, self._queries, number)
        vk.EndCommandBuffer(commands)
        return commands

    def _descriptor_sets(self, objects: ExitStack) -> list[int]:
        """One for each launch."""
        queue, launches = self._queue, [each for each in self._commands if isinstance(each, Launch)]
        if not launches:
            return []
        size = structs.DescriptorPoolSize(STORAGE_BUFFER, sum(len(launch.buffers) for launch in launches))
        request = structs.DescriptorPoolCreateInfo(maxSets=len(launches), poolSizeCount=1, pPoolSizes=addressof(size))
        pool = queue.create(vk.CreateDescriptorPool, request)
        objects.callback(vk.DestroyDescriptorPool, queue.device, pool, None)
        handles = c_void_p * len(launches)
        layouts, sets = handles(*(self._pipelines[launch.kernel].set_layout for launch in launches)), handles()
        request = structs.DescriptorSetAllocateInfo(descriptorPool=pool, descriptorSetCount=len(sets))
        request.pSetLayouts = addressof(layouts)
        vk.AllocateDescriptorSets(queue.device, byref(request), sets)
        limit = self._memory.device.max_buffer_bytes()
        for launch, handle in zip(launches, sets, strict=True):
            ranges = [self._range(self._address(place), limit) for place in launch.buffers]
            buffers = (structs.DescriptorBufferInfo * len(ranges))(*ranges)
            write = structs.WriteDescriptorSet(
                dstSet=handle, descriptorCount=len(ranges), descriptorType=STORAGE_BUFFER
            )
            write.pBufferInfo = addressof(buffers)
            vk.UpdateDescriptorSets(queue.device, 1, byref(write), 0, None)
        return list(sets)

    def _range(self, address: int, limit: int) -> tuple[int, int, int]:
        """A binding reaches to the end of its allocation. One with no bytes, which no shader reads, goes elsewhere."""
        allocation, offset = self._memory.allocator.locate(address)
        if offset >= allocation.size:
            return self._range(0, limit)
        if offset % (alignment := self._queue.physical.limits.minStorageBufferOffsetAlignment):
            raise DeviceError(f"{self._memory.device} aligns buffers to {alignment} bytes, and this code does not.")
        return allocation.buffer, offset, min(allocation.size - offset, limit)

    def _dispatch(self, commands: int, launch: Launch, descriptors: int) -> None:
        pipeline, count = self._pipelines[launch.kernel], len(launch.constants)
        vk.CmdBindPipeline(commands, _COMPUTE, pipeline.handle)
        vk.CmdBindDescriptorSets(commands, _COMPUTE, pipeline.layout, 0, 1, byref(c_void_p(descriptors)), 0, None)
        if count:
            constants = (c_uint32 * count)(*launch.constants)
            vk.CmdPushConstants(commands, pipeline.layout, COMPUTE_STAGE, 0, 4 * count, constants)
        barrier(commands)
        vk.CmdDispatch(commands, *launch.grid)

    def _fill(self, commands: int, address: int, size: int, pattern: int) -> None:
        """Vulkan fills whole words. The bytes before and after those are copied from a word at address 0."""
        end = address + size
        first = min(round_up(address, 4), end)
        last = max(end - end % 4, first)
        edges = [(start, stop - start) for start, stop in ((address, first), (last, end)) if stop > start]
        for start, length in [(first, last - first)] * (last > first) + [(0, 4)] * bool(edges):
            allocation, offset = self._memory.allocator.locate(start)
            barrier(commands)
            vk.CmdFillBuffer(commands, allocation.buffer, offset, length, pattern)
        for start, length in edges:
            self._memory.record_copy(commands, start, 0, length)
