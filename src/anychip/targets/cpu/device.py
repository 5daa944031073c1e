"""The host's processor, as a device."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from anychip.artifact.manifest import Entry, Module
from anychip.core.dtypes import NUMPY, Array, as_bytes
from anychip.core.target import STACK_BYTES
from anychip.runtime.device import Limits, Timings
from anychip.runtime.iree import api
from anychip.runtime.iree.api import HalBufferView
from anychip.runtime.iree.device import IreeDevice
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.opening import Driver, open_device
from anychip.runtime.iree.session import Session
from anychip.support.threads import usable_cores
from anychip.targets.cpu import features
from anychip.targets.cpu.inlining import InlinePolicy

T = TypeVar("T")
WORKER_FLAGS = (f"--task_worker_stack_size={2 * STACK_BYTES}",)
_CACHE = f"caching:*=*;{1 << 28};16"  # the bytes and the buffers that are kept for reuse


def _driver(threads: int) -> Driver:
    flags = (f"--task_topology_group_count={threads}", *WORKER_FLAGS)
    # Windows grows a stack a page at a time, and a kernel's frame skips pages. IREE's workers get theirs whole.
    workers = threads > 1 or sys.platform == "win32"
    return Driver("local-task" if workers else "local-sync", flags, allocators=(_CACHE,), has_workers=workers)


class _Memory(IreeMemory):
    """The host's memory.

    It has its own `upload` and `download`, since every Python call here is part of each call's fixed cost.
    """

    mapped = True

    def upload(self, array: Array, dtype: str) -> HalBufferView:
        data = np.ascontiguousarray(array) if array.size else np.zeros(4, np.uint8)
        buffer = self._allocator.allocate_buffer_copy(api.DEVICE_LOCAL, api.MAPPABLE, self._hal, data)
        return api.new_view(buffer, array.shape, api.ELEMENT_TYPES[dtype])

    def share(self, array: Array, dtype: str) -> HalBufferView:
        buffer = self._allocator.import_host_allocation(as_bytes(array), api.STAGING, api.MAPPABLE)
        return api.new_view(buffer, array.shape, api.ELEMENT_TYPES[dtype])

    def download(self, buffer: HalBufferView, dtype: str) -> Array:
        if 0 in (shape := buffer.shape):
            return np.empty(shape, NUMPY[dtype])
        return np.ndarray(shape, NUMPY[dtype], buffer.get_buffer().map())


class _Executable(IreeExecutable):
    def __init__(self, memory: IreeMemory, entry: Entry, module: Module, code: Array, weights: Mapping[str, Array]):
        super().__init__(memory, entry, module, code, weights)

        def alone() -> Session:
            return Session(open_device(memory.device, _driver(1)), code, weights)

        self._chooser = InlinePolicy(self.session, alone) if memory.opened.driver.has_workers else None

    def call(
        self, operands: Sequence[HalBufferView], shapes: object, meanwhile: Callable[[list[HalBufferView]], T]
    ) -> tuple[list[HalBufferView], T]:
        call = self._with_workspace(operands, shapes), self._results, meanwhile
        return self._chooser.call(shapes, *call) if self._chooser else self.session.call(*call)

    def profile(self, operands: Sequence[Array], shapes: object, seconds: float) -> list[Timings]:
        from anychip.runtime.iree import profiler

        flags = ["--device=local-task", *self.memory.opened.driver.flags, f"--device_allocator={_CACHE}"]
        return profiler.profile(self, operands, seconds, flags, "host-execution")


class CpuDevice(IreeDevice):
    """The host's processor."""

    driver = _driver(1)
    executable_type = _Executable
    survives_forks, splits_keys = True, False

    @property
    def name(self) -> str:
        return self.backend

    def open(self, threads: int | None) -> IreeMemory:
        return _Memory(open_device(self, _driver(threads or usable_cores())))

    def limits(self, threads: int | None) -> Limits:
        from anychip.targets.cpu.limits import measure

        return measure(threads or usable_cores(), usable_cores())


@functools.cache
def processor() -> CpuDevice:
    return CpuDevice("cpu", 0, features.name(), features.features())
