"""Open IREE's devices, and share each among the models on it."""

import threading
import weakref
from contextlib import nullcontext
from typing import Any

import iree.runtime as rt
from iree.runtime import _binding

from anychip.runtime import exits, forks, hardware
from anychip.runtime.devices import Device, driver_of
from anychip.runtime.waiting import Waiter
from anychip.targets.cpu import STACK_BYTES

WORKER_FLAGS = (f"--task_worker_stack_size={2 * STACK_BYTES}",)
CPU_CACHE = f"caching:*=*;{1 << 28};16"
# For each heap, the bytes and the buffers that are kept for reuse. CUDA has none: there IREE 3.14's cache frees a
# buffer twice, and in between, another thread may have been given its address.
CACHING = {"cpu": [CPU_CACHE], "rocm": [f"caching:device_local=*;{1 << 32};64,host_local=*;{1 << 28};16"]}


class Opened:
    """IREE's device. Models share it, and with it its worker threads and its cache of buffers."""

    def __init__(self, device: Device, threads: int):
        self.has_workers = threads > 1
        self.waiter = Waiter() if device.backend == "cuda" else None
        with self.waiter.adopting_new_threads() if self.waiter else nullcontext():
            self.hal = _create(device, threads)
        exits.empty_first(self, device.backend)


_open: weakref.WeakValueDictionary[tuple[Device, int], Opened] = weakref.WeakValueDictionary()
_pinned: dict[tuple[Device, int], Opened] = {}
_opening = threading.Lock()


def open_device(device: Device, threads: int | None) -> Opened:
    threads = (threads or hardware.usable_cores()) if device.backend == "cpu" else 0
    key = device, threads
    with _opening:
        opened = _open.get(key)
        if opened is None:
            opened = _open[key] = Opened(device, threads)
            # A device stays open, since results may point into its memory, and a card takes most of a second to open.
            # lavapipe's is closed with its last model, because it keeps two cores busy.
            if not device.emulated:
                _pinned[key] = opened
            if device.backend == "vulkan":
                weakref.finalize(opened, _close_soon, opened.hal)
        return opened


def forget(device: Device) -> None:
    """A lost device stays lost, so models that are loaded from now on open it anew."""
    with _opening:
        _open.pop((device, 0), None)
        if (lost := _pinned.pop((device, 0), None)) and device.backend != "vulkan":
            forks.leak(lost)


def _start_afresh() -> None:
    global _opening
    forks.leak(list(_open.values()))
    _open.clear()
    _opening = threading.Lock()


forks.in_child(_start_afresh)


def _close_soon(hal: Any) -> None:
    """Freeing a buffer after its device is a crash, and Python frees a model's parts in no fixed order."""
    if threading.main_thread().is_alive():
        threading.Timer(0.25, lambda: hal).start()
    else:  # the process is ending, perhaps with models that are still open
        exits.close_last(hal)


def _create(device: Device, threads: int) -> Any:
    if device.backend == "cpu":
        rt.flags.parse_flags(f"--task_topology_group_count={threads}", *WORKER_FLAGS)
        driver = _binding.create_hal_driver("local-task" if threads > 1 else "local-sync")
        return driver.create_default_device(allocators=CACHING["cpu"])
    driver = driver_of(device.backend)
    allocators = CACHING.get(device.backend)
    return driver.create_device(driver.query_available_devices()[device.ordinal], allocators=allocators)
