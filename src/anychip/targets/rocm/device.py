"""AMD's cards, as devices."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from anychip.runtime.device import Device, Guard
from anychip.runtime.interop import dlpack
from anychip.runtime.iree.api import HalBufferView, Reference
from anychip.runtime.iree.device import IreeDevice, discover
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.iree.guard import IreeGuard
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.opening import Driver
from anychip.targets.rocm import buffers, hip

_FILES = ("libamdhip64.so", *(f"{at}libamdhip64.so.{n}" for at in ("", "/opt/rocm/lib/") for n in (7, 6)))
_loans = functools.cache(buffers.Loans)  # by the card's ordinal


@functools.cache
def _occupancy(ordinal: int) -> buffers.Occupancy:
    return buffers.Occupancy()


class _Displaced(threading.local):
    def __init__(self) -> None:
        self.ordinals: list[int] = []


_displaced = _Displaced()


class _Guard(IreeGuard):
    """A guard that selects the card, and then the caller's own again. IREE 3.14 leaves its card selected."""

    def __enter__(self) -> None:
        super().__enter__()
        try:
            _loans(self._device.ordinal).reclaim()
            _displaced.ordinals.append(hip.select(self._device.ordinal))
        except RuntimeError as error:
            super().__exit__(None, error, None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            hip.select(_displaced.ordinals.pop())
        except RuntimeError as failure:
            error = error or failure
        super().__exit__(kind, error, traceback)


class _Memory(IreeMemory):
    def lend(self, buffer: HalBufferView, dtype: str) -> object:
        return _loans(self.device.ordinal).watch(super().lend(buffer, dtype))

    def synchronize(self) -> None:
        hip.synchronize(self.device.ordinal)


class _Executable(IreeExecutable):
    def _with_workspace(self, operands: Sequence[HalBufferView], shapes: object) -> Sequence[Reference]:
        # A caller often holds one call's results during the next, and IREE may allocate a few buffers of its own.
        count = len(operands) + 2 * self._results + 4
        if _occupancy(self.memory.device.ordinal).overflows_with((id(self), shapes), count):
            self.memory.trim()
        return super()._with_workspace(operands, shapes)


class RocmDevice(IreeDevice):
    """One AMD GPU."""

    driver = Driver(
        "hip",
        library=() if hip.chosen_files() else _FILES,
        # For each heap, the bytes and the buffers that are kept for reuse.
        allocators=(f"caching:device_local=*;{1 << 32};{buffers.KEPT},host_local=*;{1 << 28};16",),
        dlpack_type=dlpack.ROCM,
    )
    memory_type = _Memory
    executable_type = _Executable
    max_batched_tokens = 4096

    def open(self, threads: int | None) -> IreeMemory:
        with hip.selected(self.ordinal):
            return super().open(threads)

    def guard(self, target: str) -> Guard:
        return _Guard(self, self.driver, target)

    def free_bytes(self) -> int:
        return hip.free_bytes(self.ordinal)


def cards() -> list[Device]:
    def describe(ordinal: int, info: dict[str, Any]) -> Device:
        chip = hip.chip(ordinal)
        return RocmDevice("rocm", ordinal, f"{info['name']}, {chip}, HIP {hip.version()}", frozenset({chip}))

    return discover(RocmDevice.driver, describe, "Install ROCm's HIP runtime.")
