"""A logical device and its one queue, in which every command waits for the one before."""

import atexit
import ctypes
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from ctypes import addressof, byref, c_char_p, c_float, c_uint64, c_void_p
from functools import partial

from anychip.targets.vulkan import structs
from anychip.targets.vulkan.loader import DEVICE_LOST, VulkanError, chained, created, vk
from anychip.targets.vulkan.physical import PhysicalDevice

_RESETTABLE, _ONE_TIME, _SIMULTANEOUS, _TIMELINE = 2, 1, 4, 1
_STAGES, _HOST_STAGE = 0x800 | 0x1000, 0x4000  # compute shaders and transfers
_WRITES, _READS, _HOST_READS = 0x40 | 0x1000, 0x20 | 0x800, 0x2000
_BETWEEN = structs.MemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_WRITES | _READS)
_TO_HOST = structs.MemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_HOST_READS)
_PATIENCE = 50_000_000  # nanoseconds of one wait, after which Python may see a signal


def barrier(commands: int) -> None:
    vk.CmdPipelineBarrier(commands, _STAGES, _STAGES, 0, 1, byref(_BETWEEN), 0, None, 0, None)


def barrier_for_host(commands: int) -> None:
    vk.CmdPipelineBarrier(commands, _STAGES, _HOST_STAGE, 0, 1, byref(_TO_HOST), 0, None, 0, None)


class Queue:
    """The queue. Each submission signals the next *tick* of one semaphore.

    A thread holds `lock` for all but `wait` and `release`. A card's caller spins for `spin` seconds. Ctrl-C may come
    after any call, so what must follow one is in a `finally`, and makes no call itself.
    """

    def __init__(self, physical: PhysicalDevice, spin: float):
        self.physical, self._spin, self._process = physical, spin, os.getpid()
        family, self.timestamp_bits = physical.queue_family()
        priority, names = c_float(1), (c_char_p * len(physical.extensions))(*physical.extensions)
        wanted = structs.DeviceQueueCreateInfo(
            queueFamilyIndex=family, queueCount=1, pQueuePriorities=addressof(priority)
        )
        request = structs.DeviceCreateInfo(queueCreateInfoCount=1, pQueueCreateInfos=addressof(wanted))
        request.enabledExtensionCount, request.ppEnabledExtensionNames = len(names), addressof(names)
        self.device = created(vk.CreateDevice, physical.handle, chained(request, *physical.enabled), None)
        self._queue = created(vk.GetDeviceQueue, self.device, family, 0)
        pool = structs.CommandPoolCreateInfo(flags=_RESETTABLE, queueFamilyIndex=family)
        self._pool = self.create(vk.CreateCommandPool, pool)
        timeline = structs.SemaphoreTypeCreateInfo(semaphoreType=_TIMELINE)
        self._semaphore = c_void_p(self.create(vk.CreateSemaphore, structs.SemaphoreCreateInfo(), timeline))
        self.lock, self._submitted, self._passed, self._is_lost = threading.Lock(), 0, 0, False
        self._open, self._batch, self._spare = 0, list[int](), list[int]()
        self._due: deque[tuple[int, Callable[[], object]]] = deque()
        self._landings: deque[tuple[int, Callable[[], object]]] = deque()
        self._released: deque[Callable[[], object]] = deque()
        atexit.register(self._finish)

    def create(self, function: Callable[..., object], *request: ctypes.Structure) -> int:
        return created(function, self.device, chained(*request), None)

    def begin(self, reusable: bool) -> int:
        """A command buffer that is being recorded."""
        if self._spare:
            commands = self._spare.pop()
        else:
            request = structs.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
            commands = created(vk.AllocateCommandBuffers, self.device, byref(request))
        flags = _SIMULTANEOUS if reusable else _ONE_TIME
        vk.BeginCommandBuffer(commands, byref(structs.CommandBufferBeginInfo(flags=flags)))
        return commands

    def free(self, commands: int) -> None:
        vk.FreeCommandBuffers(self.device, self._pool, 1, byref(c_void_p(commands)))

    def commands(self) -> int:
        """The command buffer for what is to run next, once. Each command needs a `barrier` before it."""
        self._open = self._open or self.begin(reusable=False)
        return self._open

    def enqueue(self, commands: int) -> None:
        self._close()
        self._batch.append(commands)

    def submit(self) -> int:
        """Start all that has been queued, and give the tick of its end."""
        self._close()
        if self._batch:
            batch, tick = (c_void_p * len(self._batch))(*self._batch), c_uint64(self._submitted + 1)
            values = structs.TimelineSemaphoreSubmitInfo(signalSemaphoreValueCount=1)
            request = structs.SubmitInfo(commandBufferCount=len(batch), signalSemaphoreCount=1)
            request.pCommandBuffers, request.pSignalSemaphores = addressof(batch), addressof(self._semaphore)
            values.pSignalSemaphoreValues = addressof(tick)
            submit, reference = vk.QueueSubmit, chained(request, values)
            try:
                submit(self._queue, 1, reference, None)
            except VulkanError:
                self._is_lost = True  # with the batch went commands that other callers rely on
                raise
            finally:
                self._batch, self._submitted = [], tick.value
        return self._submitted

    def after(self, action: Callable[[], object]) -> None:
        """Do something at most once, when all that has been queued has ended. It runs under the lock."""
        tick = self._submitted + bool(self._open or self._batch)
        if tick == self._passed:
            action()
        else:
            self._due.append((tick, action))

    def land(self, copy: Callable[[], object]) -> None:
        """Copy what the latest command brings to the host, at least once."""
        self._landings.append((self._submitted + 1, copy))

    def release(self, action: Callable[[], object]) -> None:
        """Have an action run under the lock, now or soon. It is for finalizers, which may interrupt any thread."""
        self._released.append(action)
        if self._process == os.getpid() and not self.lock.locked():
            with self.lock, suppress(VulkanError):
                self._collect()

    def wait(self, tick: int) -> None:
        if tick > self._passed:
            self._block(tick)
            with self.lock:
                self._pass(tick)

    def drain(self) -> None:
        """Wait for everything, under the lock."""
        self._block(tick := self.submit())
        self._pass(tick)

    def synchronize(self) -> None:
        with self.lock:
            tick = self.submit()
        self.wait(tick)

    def _close(self) -> None:
        if commands := self._open:
            end, due = vk.EndCommandBuffer, (self._submitted + 1, partial(self._spare.append, commands))
            try:
                end(commands)
            finally:
                self._open = 0
                self._batch += [commands]
                self._due += [due]

    def _block(self, tick: int) -> None:
        if self._is_lost:
            raise VulkanError("QueueSubmit", DEVICE_LOST)
        value, deadline = c_uint64(), time.perf_counter() + self._spin
        while time.perf_counter() < deadline:
            vk.GetSemaphoreCounterValue(self.device, self._semaphore, byref(value))
            if value.value >= tick:
                return
        value.value = tick
        request = structs.SemaphoreWaitInfo(semaphoreCount=1)
        request.pSemaphores, request.pValues = addressof(self._semaphore), addressof(value)
        while vk.WaitSemaphores(self.device, byref(request), _PATIENCE):
            pass

    def _pass(self, tick: int) -> None:
        while self._landings and self._landings[0][0] <= tick:
            self._landings[0][1]()
            self._landings.popleft()
        self._passed = max(self._passed, tick)
        while self._due and self._due[0][0] <= tick:
            self._due.popleft()[1]()
        self._collect()

    def _collect(self) -> None:
        while self._released:
            self._released.popleft()()

    def _finish(self) -> None:
        """A driver that is unloaded while the device works may crash."""
        if self._process == os.getpid() and self._submitted > self._passed:
            with suppress(VulkanError):
                self._block(self._submitted)
