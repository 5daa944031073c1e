"""The CPU backend: native code for x86-64, Arm and RISC-V."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from anychip.core.target import Target
from anychip.runtime.device import Device
from anychip.targets.cpu.targets import TARGETS, architecture
from anychip.targets.iree import IreeBackend

if TYPE_CHECKING:
    from anychip.kernels.timing import KernelTimer


class CpuBackend(IreeBackend):
    """The backend "cpu"."""

    name = "cpu"
    targets = TARGETS
    priority = 10
    on_host = True
    can_tune = True

    def default_targets(self, arithmetic: Sequence[str]) -> Sequence[Target]:
        native = [target for target in self.targets if architecture() in target.requires]
        return [target for target in native if target.only_for in (None, *arithmetic)]

    def serves_torch(self, device_type: str, hip: bool) -> bool:
        return device_type == "cpu"

    def discover(self) -> Sequence[Device]:
        from anychip.targets.cpu.device import processor

        return [processor()]

    def kernel_timer(self, device: Device, target: Target, threads: int | None) -> "KernelTimer":
        from anychip.targets.cpu.kernel_timer import CpuKernelTimer

        return CpuKernelTimer(device, target, threads)
