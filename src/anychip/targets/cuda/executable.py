"""A module on a CUDA card. IREE makes the first call of each shape, and a CUDA graph the later ones."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from anychip.artifact.manifest import Entry, Module
from anychip.core.dtypes import Array
from anychip.errors import DeviceError
from anychip.runtime.device import Timings
from anychip.runtime.iree.api import HalBufferView
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.iree.memory import IreeMemory
from anychip.targets.cuda.recording import Recording
from anychip.targets.cuda.replay import Replayer
from anychip.targets.cuda.step_graphs import StepGraphs
from anychip.targets.cuda.transfers import TorchTransfer, Transfer

T = TypeVar("T")


class CudaExecutable(IreeExecutable):
    def __init__(self, memory: IreeMemory, entry: Entry, module: Module, code: Array, weights: Mapping[str, Array]):
        super().__init__(memory, entry, module, code, weights)
        signature = entry.signature
        specs = [*signature.outputs, *(signature.inputs[n] for n in signature.mutated_inputs)]
        self._dtypes = [spec.dtype for spec in specs]
        dtypes = [*self._dtypes[: len(specs) - signature.donated], *["i32"] * bool(signature.faults)]
        self.replayer = Replayer(self.session, memory, code, dtypes) if Replayer.suits(self.session) else None
        self.replays = self.replayer is not None
        self._target, self._guard = module.target, memory.device.guard(module.target)
        self._last: tuple[object, Recording, TorchTransfer, list[int]] | None = None

    def call(
        self, operands: Sequence[HalBufferView], shapes: object, meanwhile: Callable[[list[HalBufferView]], T]
    ) -> tuple[list[HalBufferView], T]:
        self._last = None  # the workspace may move
        if self.replayer:
            self.replayer.make_room()
        answer = super().call(operands, shapes, meanwhile)
        if self.replayer:
            self.replayer.has_seen(shapes)
        return answer

    def replay(
        self, inputs: Sequence[Any], shapes: object, given: Sequence[Any] | None = None, times: Timings | None = None
    ) -> list[Any] | None:
        if not self.replayer or not (recording := self.replayer.recording(shapes, inputs)):
            return None
        workspace, self._last = [], None
        if self.workspace:
            if (address := self.workspace.address_for(shapes)) is None:
                return None
            workspace = [address]
        ordinal = self.memory.device.ordinal
        transfer = Transfer(inputs) if given is None else TorchTransfer(ordinal, given, inputs, len(self._dtypes))
        results, graph = self.replayer.run(shapes, recording, transfer, workspace, times is not None)
        if isinstance(transfer, TorchTransfer):
            self._last = shapes, recording, transfer, workspace
        if times is not None:
            times += zip((command.kernel for command in recording.commands), graph.milliseconds(), strict=True)
        return results

    def repeat(self, given: Sequence[Any]) -> tuple[list[Any], object] | None:
        if (last := self._last) is None or not last[2].serves(given):
            return None
        assert self.replayer is not None
        self._last = None  # if the call fails
        with self._guard:
            results, _ = self.replayer.run(*last)
        self._last = last
        return results, last[0]

    def step_queue(self) -> StepGraphs | None:
        return StepGraphs(self.replayer, self.memory, self.workspace, self._dtypes[0]) if self.replayer else None

    def profile(self, operands: Sequence[Array], shapes: object, seconds: float) -> list[Timings]:
        calls, end = list[Timings](), time.monotonic() + seconds
        while len(calls) < 3 or time.monotonic() < end:
            calls.append([])
            if self.replay(operands, shapes, times=calls[-1]) is None:
                raise DeviceError(
                    f"On {self.memory.device.name}, a model cannot be profiled if it has state or a product that no"
                    " kernel took, or if an earlier release built it. In that case, run"
                    f" `anychip compile FILE -t {self._target} -o FILE`."
                )
        return calls
