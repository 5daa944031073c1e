"""The Vulkan backend: one build for the GPUs of every vendor."""

from collections.abc import Sequence

from anychip.core.target import Target
from anychip.runtime.device import Device
from anychip.targets.iree import IreeBackend
from anychip.targets.vulkan.targets import MATRIX_8, MATRIX_16, PORTABLE, TARGETS


class VulkanBackend(IreeBackend):
    """The backend "vulkan"."""

    name = "vulkan"
    targets = TARGETS
    priority = 20

    def default_targets(self, arithmetic: Sequence[str]) -> Sequence[Target]:
        if "f16" in arithmetic:
            return [PORTABLE, MATRIX_16, MATRIX_8]
        return [PORTABLE, MATRIX_16] if "bf16" in arithmetic else [PORTABLE]  # no device has smaller ones of bf16

    def discover(self) -> Sequence[Device]:
        from anychip.targets.vulkan.device import gpus

        return gpus()
