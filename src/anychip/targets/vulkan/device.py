"""The devices that have a Vulkan driver."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from anychip.artifact.manifest import Entry, Module
from anychip.core.dtypes import Array
from anychip.core.program import TRIP_COUNT_FUNCTION
from anychip.errors import DeviceError
from anychip.runtime.device import Device, Guard, Timings
from anychip.runtime.iree.api import HalBuffer, HalBufferView
from anychip.runtime.iree.device import IreeDevice, discover
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.iree.guard import IreeGuard
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.opening import Driver, hal_driver
from anychip.targets.vulkan import loader

T = TypeVar("T")
_DRIVER = Driver("vulkan", queued=True, closes_at_exit=True)
_LAVAPIPE_STEPS = 65_535  # that the loops of one thread may take together


class _Memory(IreeMemory):
    def _copy_in(self, data: Array) -> HalBuffer:
        return self._stager.upload(data)


class _Executable(IreeExecutable):
    """An executable that refuses a call in which lavapipe has cut a loop short."""

    def __init__(self, memory: IreeMemory, entry: Entry, module: Module, code: Array, weights: Mapping[str, Array]):
        super().__init__(memory, entry, module, code, weights)
        limited = "llvmpipe" in memory.device.description
        self._steps = self.session.program.lookup_function(TRIP_COUNT_FUNCTION) if limited else None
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
        """Check the trip counts of the code that has run since the last check."""
        if self._steps is not None and (steps := self.session.query(self._steps).get_variant(0)) > _LAVAPIPE_STEPS:
            raise DeviceError(
                f"{self.memory.device} ends a thread's loops after {_LAVAPIPE_STEPS:,} steps, and this model needs"
                f" {steps:,} at these sizes. Use smaller inputs, or another device."
            )

    def profile(self, operands: Sequence[Array], shapes: object, seconds: float) -> list[Timings]:
        from anychip.runtime.iree import profiler

        path = hal_driver(_DRIVER).query_available_devices()[self.memory.device.ordinal]["path"]
        return profiler.profile(self, operands, seconds, [f"--device=vulkan://{path}"], "dispatch-events")


class VulkanDevice(IreeDevice):
    """One Vulkan physical device."""

    driver = _DRIVER
    memory_type = _Memory
    executable_type = _Executable
    max_cache_bytes = 1 << 30  # the kernels' offsets have 32 bits

    def guard(self, target: str) -> Guard:
        advice = "Without Resizable BAR, which the firmware turns on, only 256 MB of a card can be used."
        return IreeGuard(self, self.driver, target, "" if self.emulated else advice)

    def free_bytes(self) -> int:
        return 0 if self.emulated else loader.free_bytes(self.description)

    def max_buffer_bytes(self) -> int:
        """The size of the largest buffer.

        Past it, a shader reads zeros or wraps around. lavapipe states too little, and refuses what is too much.
        """
        return (1 << 32) - 1 if self.emulated else loader.max_buffer_bytes(self.description)


def gpus() -> list[Device]:
    def describe(ordinal: int, info: dict[str, Any]) -> Device:
        report = hal_driver(_DRIVER).dump_device_info(info["device_id"])
        features = frozenset(re.findall(r"(\w+)=yes", report)) | loader.features(info["name"])
        return VulkanDevice("vulkan", ordinal, info["name"], features, emulated="\ntype: cpu" in report)

    advice = "Install the Vulkan loader (libvulkan1) and a Vulkan 1.3 driver; mesa-vulkan-drivers has one for CPUs."
    return discover(_DRIVER, describe, advice)
