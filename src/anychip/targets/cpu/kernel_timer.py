"""Time one CPU kernel through IREE. Its code is MLIR, so this needs the compiler."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from anychip.core.dtypes import Array, as_bytes
from anychip.core.sizes import ceil_div
from anychip.core.target import IreeTarget, Target
from anychip.errors import CompileError
from anychip.kernels.launch import Launch
from anychip.kernels.timing import RESULT
from anychip.runtime.device import Device
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.session import Session
from anychip.weights.layouts import PLAIN

_COLD_BYTES = 1 << 24  # of copies of the weights that calls take turns with, since in a model they are not in cache
_MAX_COPIES = 16


class CpuKernelTimer:
    """The `KernelTimer` for CPUs."""

    max_elements = 1 << 22
    turn_seconds = 0.05

    def __init__(self, device: Device, target: Target, threads: int | None):
        memory = device.open(threads)
        assert isinstance(memory, IreeMemory) and isinstance(target, IreeTarget)
        self._memory, self._target = memory, target
        self._sessions: dict[str, Session] = {}

    def bind(self, launch: Launch, buffers: Mapping[str, Array], sizes: Mapping[str, int]) -> "_CpuKernel":
        if launch.name not in self._sessions:
            try:
                from anychip.lowering.iree.driver import compile_alone
            except ImportError as error:
                raise CompileError("Tuning for a CPU needs the compiler: pip install '.[compile]'") from error
            code = compile_alone(launch, self._target)
            self._sessions[launch.name] = Session(self._memory.opened, code, {})
        session = self._sessions[launch.name]
        return _CpuKernel(session, self._memory, launch, buffers, sizes)


class _CpuKernel:
    def __init__(
        self,
        session: Session,
        memory: IreeMemory,
        launch: Launch,
        buffers: Mapping[str, Array],
        sizes: Mapping[str, int],
    ):
        self._session, self._memory, self._like = session, memory, buffers[RESULT]

        def upload(name: str) -> Any:
            return memory.upload(as_bytes(launch.layouts.get(name, PLAIN).pack(buffers[name])).view(np.int8), "i8")

        numbers = np.array([*launch.grid(sizes), self._like.nbytes, *(sizes[name] for name in launch.sizes)])
        shared = {name: upload(name) for name in launch.inputs} | {"numbers": memory.upload(numbers, "i64")}
        copies = min(ceil_div(_COLD_BYTES, buffers["weight"].nbytes), _MAX_COPIES)
        self._turns = itertools.cycle([[*(shared | {"weight": upload("weight")}).values()] for _ in range(copies)])

    def _call(self) -> Any:
        return self._session.call(next(self._turns), 1, len)[0][0]

    def result(self) -> Array:
        return self._memory.download(self._call(), "i8").view(self._like.dtype).reshape(self._like.shape)

    def seconds(self) -> float:
        start = time.perf_counter()
        self._call()
        return time.perf_counter() - start
