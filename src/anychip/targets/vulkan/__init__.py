"""The Vulkan backend: one build for the GPUs of every vendor."""

from collections.abc import Sequence

from anychip.runtime.device import Device
from anychip.targets.iree import IreeBackend
from anychip.targets.vulkan.targets import TARGETS


class VulkanBackend(IreeBackend):
    """The backend "vulkan"."""

    name = "vulkan"
    targets = TARGETS
    priority = 20

    def discover(self) -> Sequence[Device]:
        from anychip.targets.vulkan.device import gpus

        return gpus()
