"""Open IREE's drivers and devices, and share each device among the models on it."""

import functools
import threading
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from anychip.runtime.device import Device
from anychip.runtime.iree import api, exits, libraries
from anychip.runtime.iree.waiting import Waiter
from anychip.support import forks


@dataclass(frozen=True)
class Driver:
    """One of IREE's HAL drivers, and how a backend uses it."""

    name: str
    flags: tuple[str, ...] = ()  # which IREE reads as the driver is created
    library: tuple[str, ...] = ()  # the file that IREE asks for, and then the versioned ones that may stand in for it
    allocators: tuple[str, ...] = ()  # IREE's caches of buffers
    dlpack_type: int = 0  # DLPack's number for its devices, if they exchange tensors with other libraries
    has_workers: bool = False  # threads of the host do the work
    queued: bool = False  # a call returns before the device is done
    spins: bool = False  # the caller waits for it awake
    closes_at_exit: bool = False  # its devices must be closed before the process ends, and after their buffers


@functools.cache
def hal_driver(driver: Driver) -> api.HalDriver:
    if driver.library:
        libraries.provide(*driver.library)
    if driver.flags:
        api.parse_flags(*driver.flags)
    made = api.new_driver(driver.name)
    forks.in_child(lambda: forks.leak(made))
    return made


class OpenDevice:
    """IREE's device. Models share it, and with it its worker threads and its cache of buffers."""

    def __init__(self, device: Device, driver: Driver):
        self.device, self.driver = device, driver
        self.weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by their arrays' ids
        self.waiter = Waiter(driver.name) if driver.spins else None
        with self.waiter.adopting_new_threads() if self.waiter else nullcontext():
            self.hal = _create(device, driver)
        device.track(self)


_open: weakref.WeakValueDictionary[tuple[Device, Driver], OpenDevice] = weakref.WeakValueDictionary()
_pinned: dict[tuple[Device, Driver], OpenDevice] = {}
_opening = threading.Lock()


def open_device(device: Device, driver: Driver) -> OpenDevice:
    key = device, driver
    with _opening:
        opened = _open.get(key)
        if opened is None:
            opened = _open[key] = OpenDevice(device, driver)
            # A device stays open, since results may point into its memory, and a card takes most of a second to open.
            # lavapipe's is closed with its last model, because it keeps two cores busy.
            if not device.emulated:
                _pinned[key] = opened
            if driver.closes_at_exit:
                weakref.finalize(opened, _close_soon, opened.hal)
        return opened


def forget(device: Device, driver: Driver) -> None:
    """Drop a lost device. A lost device stays lost, so models that are loaded from now on open it anew."""
    with _opening:
        _open.pop((device, driver), None)
        if (lost := _pinned.pop((device, driver), None)) and not driver.closes_at_exit:
            forks.leak(lost)


def _start_afresh() -> None:
    global _opening
    hal_driver.cache_clear()
    forks.leak(list(_open.values()))
    _open.clear()
    _opening = threading.Lock()


forks.in_child(_start_afresh)


def _close_soon(hal: api.HalDevice) -> None:
    """Freeing a buffer after its device is a crash, and Python frees a model's parts in no fixed order."""
    if threading.main_thread().is_alive():
        threading.Timer(0.25, lambda: hal).start()
    else:  # the process is ending, perhaps with models that are still open
        exits.close_last(hal)


def _create(device: Device, driver: Driver) -> api.HalDevice:
    hal = hal_driver(driver)
    return hal.create_device(hal.query_available_devices()[device.ordinal], allocators=list(driver.allocators) or None)
