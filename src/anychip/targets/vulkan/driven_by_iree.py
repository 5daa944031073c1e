"""Modules that have no launch plan, which IREE's Vulkan driver runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from anychip.artifact.manifest import Entry, Module
from anychip.core.dtypes import Array
from anychip.core.program import TRIP_COUNT_FUNCTION
from anychip.runtime.device import Timings
from anychip.runtime.iree.api import HalBuffer, HalBufferView
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.opening import Driver, hal_driver
from anychip.targets.vulkan.loop_limit import check_steps, limits_loops

T = TypeVar("T")
DRIVER = Driver("vulkan", queued=True, closes_at_exit=True)


class StagedMemory(IreeMemory):
    """IREE's memory, with uploads that go through its queue."""

    def _copy_in(self, data: Array) -> HalBuffer:
        return self._stager.upload(data)


class CountedExecutable(IreeExecutable):
    """An executable that refuses a call in which lavapipe has cut a loop short."""

    def __init__(self, memory: IreeMemory, entry: Entry, module: Module, code: Array, weights: Mapping[str, Array]):
        super().__init__(memory, entry, module, code, weights)
        self._steps = self.session.program.lookup_function(TRIP_COUNT_FUNCTION) if limits_loops(memory.device) else None
        self._check_steps()

    def wait(self) -> None:
        self.session.wait()
        self._check_steps()

    def call(
        self, operands: Sequence[HalBufferView], shapes: object, meanwhile: Callable[[list[HalBufferView]], T]
    ) -> tuple[list[HalBufferView], T]:
        answer = super().call(operands, shapes, meanwhile)
        self._check_steps()
        return answer

    def _check_steps(self) -> None:
        if self._steps is not None:
            check_steps(self.memory.device, self.session.query(self._steps).get_variant(0))

    def profile(self, operands: Sequence[Array], shapes: object, seconds: float) -> list[Timings]:
        from anychip.runtime.iree import profiler

        path = hal_driver(DRIVER).query_available_devices()[self.memory.device.ordinal]["path"]
        return profiler.profile(self, operands, seconds, [f"--device=vulkan://{path}"], "dispatch-events")
