"""Copies through a device's queue. On NVIDIA's Vulkan driver a new semaphore costs 0.5 ms, so they are kept."""

import threading
from typing import Any

import iree.runtime as rt
import numpy as np

from anychip.core.dtypes import Array

_Memory, _Usage = rt.MemoryType, rt.BufferUsage
DEVICE_LOCAL, STAGING = int(_Memory.DEVICE_LOCAL), int(_Memory.HOST_LOCAL | _Memory.DEVICE_VISIBLE)
MAPPABLE = int(_Usage.DEFAULT | _Usage.MAPPING)
_READ_BACK = int(_Usage.TRANSFER_TARGET | _Usage.MAPPING_SCOPED)
_SMALL, _KEPT = 1 << 20, 1 << 26  # bytes that are written straight to the card, and that the staging buffer may keep


class Timeline:
    """One semaphore for work that is waited for before the next begins."""

    def __init__(self, hal: Any):
        self._hal, self._semaphore, self._value = hal, None, 0
        self._settled = False

    def next(self) -> tuple[Any, int]:
        if not self._settled:  # a semaphore that has failed stays so
            self._semaphore, self._value = self._hal.create_semaphore(0), 0
        self._value, self._settled = self._value + 1, False
        return self._semaphore, self._value

    def wait(self) -> None:
        assert self._semaphore is not None
        self._semaphore.wait(self._value)
        self._settled = True


class Stager:
    def __init__(self, hal: Any):
        self._hal, self._timeline, self._lock = hal, Timeline(hal), threading.RLock()
        self._landing: Any = None
        self._window = True  # whether the host may write to some of the card's memory

    def copy(self, source: Any, target: Any) -> Any:
        with self._lock:
            self._hal.queue_copy(source, target, [], [self._timeline.next()])
            self._timeline.wait()
        return target

    def upload(self, data: Array) -> Any:
        allocator = self._hal.allocator
        if self._window and data.nbytes <= _SMALL:
            try:
                return allocator.allocate_buffer_copy(
                    DEVICE_LOCAL | int(_Memory.HOST_VISIBLE), MAPPABLE, self._hal, data
                )
            except (RuntimeError, ValueError, MemoryError):
                self._window = False
        source = allocator.allocate_buffer_copy(STAGING, MAPPABLE, self._hal, data)
        return self.copy(source, allocator.allocate_buffer(DEVICE_LOCAL, int(_Usage.DEFAULT), data.nbytes))

    def download(self, source: Any, shape: list[int], dtype: Any) -> Array:
        with self._lock:
            landing, size = self._landing, source.byte_length()
            if landing is None or landing.byte_length() < size:
                landing = self._hal.allocator.allocate_buffer(STAGING, _READ_BACK, size)
                self._landing = landing if size <= _KEPT else self._landing
            array: Array = np.ndarray(shape, dtype, self.copy(source, landing).map())
            return array.copy()
