"""The devices that have a Vulkan driver. anychip runs launch plans there itself, and IREE runs all other modules."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anychip.artifact.launch_plan import PLAN_VERSION
from anychip.artifact.manifest import Entry, Module
from anychip.core.dtypes import Array
from anychip.runtime.device import Device, DeviceLost, Executable, Guard, Memory
from anychip.runtime.iree.device import IreeDevice, discover
from anychip.runtime.iree.guard import IreeGuard
from anychip.runtime.iree.opening import hal_driver
from anychip.support import forks
from anychip.targets.vulkan.driven_by_iree import DRIVER, CountedExecutable, StagedMemory
from anychip.targets.vulkan.memory import VulkanMemory
from anychip.targets.vulkan.physical import PhysicalDevice, physical_device
from anychip.targets.vulkan.queue import Queue
from anychip.targets.vulkan.recorder import VulkanExecutable

_SPIN = 0.05  # seconds. NVIDIA's driver takes half a millisecond to wake a thread.
_opened: dict["VulkanDevice", VulkanMemory] = {}
_opening = threading.Lock()


@dataclass(frozen=True)
class VulkanDevice(IreeDevice):
    """One Vulkan physical device."""

    identity: tuple[str, int] = ("", 0)  # the arguments of `physical_device`

    driver = DRIVER
    memory_type = StagedMemory
    executable_type = CountedExecutable
    max_cache_bytes = 1 << 30  # the kernels' offsets have 32 bits

    @property
    def physical(self) -> PhysicalDevice:
        return physical_device(*self.identity)

    def open_for(self, modules: Sequence[Module], threads: int | None) -> Memory[Any]:
        if not all(map(_is_planned, modules)):
            return self.open(threads)
        with _opening:
            if self not in _opened:
                _opened[self] = VulkanMemory(self, Queue(self.physical, 0 if self.emulated else _SPIN))
            return _opened[self]

    def load(  # type: ignore[override]
        self, memory: Memory[Any], entry: Entry, module: Module, code: Array, weights: Mapping[str, Array]
    ) -> Executable[Any]:
        if isinstance(memory, VulkanMemory):
            return VulkanExecutable(memory, code, weights)
        return super().load(memory, entry, module, code, weights)

    def guard(self, target: str) -> Guard:
        advice = "Code without a launch plan uses only 256 MB of a card that has no Resizable BAR."
        return _Guard(self, self.driver, target, "" if self.emulated else advice)

    def free_bytes(self) -> int:
        """IREE 3.14 takes only memory that the host sees, so that is all until anychip has opened the device."""
        return 0 if self.emulated else self.physical.free_bytes(visible=self not in _opened)

    def max_buffer_bytes(self) -> int:
        """The size of the largest buffer.

        Past it, a shader reads zeros or wraps around. lavapipe states too little, and refuses what is too much.
        """
        return (1 << 32) - 1 if self.emulated else int(self.physical.limits.maxStorageBufferRange)


class _Guard(IreeGuard):
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(kind, error, traceback)
        except DeviceLost:
            _opened.pop(self._device, None)  # type: ignore[call-overload]
            raise


def _is_planned(module: Module) -> bool:
    return module.plan_version == PLAN_VERSION and not any(site.needs for site in module.sites)


def gpus() -> list[Device]:
    uuids: list[str] = []

    def describe(ordinal: int, info: dict[str, Any]) -> Device:
        report = hal_driver(DRIVER).dump_device_info(info["device_id"])
        identity = (uuid := info["path"].removeprefix("GPU-")), uuids.count(uuid)
        uuids.append(uuid)
        features = frozenset(re.findall(r"(\w+)=yes", report)) | physical_device(*identity).features
        return VulkanDevice("vulkan", ordinal, info["name"], features, "\ntype: cpu" in report, identity)

    advice = "Install the Vulkan loader (libvulkan1) and a Vulkan 1.3 driver; mesa-vulkan-drivers has one for CPUs."
    return discover(DRIVER, describe, advice)


def _start_afresh() -> None:
    global _opening
    if physical_device.cache_info().currsize:
        forks.skip_exit_handlers()
    physical_device.cache_clear()
    _opened.clear()
    _opening = threading.Lock()


forks.in_child(_start_afresh)
