"""The CUDA backend, for NVIDIA's GPUs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from anychip.core.target import Target
from anychip.runtime.device import Device
from anychip.targets.cuda.targets import TARGETS
from anychip.targets.iree import IreeBackend

if TYPE_CHECKING:
    from anychip.kernels.timing import KernelTimer


class CudaBackend(IreeBackend):
    """The backend "cuda"."""

    name = "cuda"
    targets = TARGETS
    priority = 50
    can_tune = True

    def default_targets(self, arithmetic: Sequence[str]) -> Sequence[Target]:
        return [target for target in self.targets if target.name in ("cuda:sm_80", "cuda:sm_90")]

    def serves_torch(self, device_type: str, hip: bool) -> bool:
        return device_type == "cuda" and not hip

    def discover(self) -> Sequence[Device]:
        from anychip.targets.cuda.device import cards

        return cards()

    def kernel_timer(self, device: Device, target: Target, threads: int | None) -> "KernelTimer":
        from anychip.targets.cuda.kernel_timer import CudaKernelTimer

        return CudaKernelTimer(device)
