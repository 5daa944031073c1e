"""Copies through a device's queue. On NVIDIA's Vulkan driver a new semaphore costs 0.5 ms, so they are kept."""

import threading
from typing import Any

import numpy as np

from anychip.core.dtypes import Array
from anychip.runtime.iree import api
from anychip.runtime.iree.api import DEVICE_LOCAL, MAPPABLE, STAGING, HalBuffer, HalDevice

_SMALL, _KEPT = 1 << 20, 1 << 26  # bytes that are written straight to the card, and that the staging buffer may keep


class Timeline:
    """One semaphore for work that is waited for before the next begins."""

    def __init__(self, hal: HalDevice):
        self._hal, self._value, self._settled = hal, 0, False

    def next(self) -> api.Timepoint:
        if not self._settled:  # a semaphore that has failed stays so
            self._semaphore, self._value = self._hal.create_semaphore(0), 0
        self._value, self._settled = self._value + 1, False
        return self._semaphore, self._value

    def wait(self) -> None:
        self._semaphore.wait(self._value)
        self._settled = True


class Stager:
    """Uploads and downloads through a staging buffer."""

    def __init__(self, hal: HalDevice):
        self._hal, self._timeline, self._lock = hal, Timeline(hal), threading.RLock()
        self._landing: HalBuffer | None = None
        self._window = True  # whether the host may write to some of the card's memory

    def copy(self, source: HalBuffer, target: HalBuffer) -> HalBuffer:
        with self._lock:
            self._hal.queue_copy(source, target, [], [self._timeline.next()])
            self._timeline.wait()
        return target

    def upload(self, data: Array) -> HalBuffer:
        allocator = self._hal.allocator
        if self._window and data.nbytes <= _SMALL:
            try:
                return allocator.allocate_buffer_copy(DEVICE_LOCAL | api.HOST_VISIBLE, MAPPABLE, self._hal, data)
            except (RuntimeError, ValueError, MemoryError):
                self._window = False
        source = allocator.allocate_buffer_copy(STAGING, MAPPABLE, self._hal, data)
        return self.copy(source, allocator.allocate_buffer(DEVICE_LOCAL, api.DEFAULT_USAGE, data.nbytes))

    def download(self, source: HalBuffer, shape: list[int], dtype: np.dtype[Any]) -> Array:
        with self._lock:
            landing, size = self._landing, source.byte_length()
            if landing is None or landing.byte_length() < size:
                landing = self._hal.allocator.allocate_buffer(STAGING, api.READ_BACK, size)
                self._landing = landing if size <= _KEPT else self._landing
            array: Array = np.ndarray(shape, dtype, self.copy(source, landing).map())
            return array.copy()
