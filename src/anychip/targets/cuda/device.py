"""NVIDIA's cards, as devices."""

import threading
from typing import Any

import numpy as np

from anychip.artifact.launch_plan import LaunchPlan
from anychip.core.dtypes import NUMPY, Array
from anychip.runtime.device import Device, Guard, Limits
from anychip.runtime.interop import dlpack
from anychip.runtime.iree.api import HalBufferView
from anychip.runtime.iree.device import IreeDevice, discover
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.iree.guard import IreeGuard
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.opening import Driver
from anychip.targets.cuda import driver as cuda
from anychip.targets.cuda import limits
from anychip.targets.cuda.recorder import CudaRecorder


class _Entered(threading.local):
    def __init__(self) -> None:
        self.contexts: list[cuda.CurrentContext] = []


_entered = _Entered()


class _Guard(IreeGuard):
    """A guard that makes the card's context current.

    IREE 3.14 allocates and loads code in the calling thread's context, and sets only the opening thread's.
    """

    def __enter__(self) -> None:
        super().__enter__()
        try:
            (context := cuda.CurrentContext(self._device.ordinal)).__enter__()
        except RuntimeError as error:
            super().__exit__(None, error, None)
        _entered.contexts.append(context)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            _entered.contexts.pop().__exit__()
        except RuntimeError as failure:
            error = error or failure
        super().__exit__(kind, error, traceback)


class _Memory(IreeMemory):
    def _copy_out(self, view: HalBufferView, shape: list[int], dtype: str) -> Array:
        copy = np.empty(shape, NUMPY[dtype])
        cuda.read(self.device.ordinal, dlpack.Capsule(self.lend(view, dtype)).address, copy)
        return copy

    def synchronize(self) -> None:
        cuda.synchronize(self.device.ordinal)


class _Executable(IreeExecutable):
    records = True

    def recorder(self, plan: LaunchPlan) -> CudaRecorder:
        return CudaRecorder(self, plan)


class CudaDevice(IreeDevice):
    """One NVIDIA GPU."""

    # Stream-ordered allocations cannot be exported through DLPack. There is no cache of buffers: here IREE 3.14's frees
    # a buffer twice, and in between, another thread may have been given its address.
    driver = Driver(
        "cuda",
        flags=("--cuda_async_allocations=false",),
        library=("libcuda.so", "libcuda.so.1"),
        dlpack_type=dlpack.CUDA,
        queued=True,
        spins=True,
    )
    memory_type = _Memory
    executable_type = _Executable
    max_batched_tokens = 4096

    def guard(self, target: str) -> Guard:
        return _Guard(self, self.driver, target)

    def free_bytes(self) -> int:
        return cuda.free_bytes(self.ordinal)

    def limits(self, threads: int | None) -> Limits | None:
        return limits.measure(self.ordinal)


def cards() -> list[Device]:
    def describe(ordinal: int, info: dict[str, Any]) -> Device:
        details, features = cuda.describe(ordinal)
        return CudaDevice("cuda", ordinal, f"{info['name']}, {details}", features)

    return discover(CudaDevice.driver, describe, "Install NVIDIA's driver.")
