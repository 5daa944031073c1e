"""The CUDA backend, for NVIDIA's GPUs."""

from collections.abc import Sequence

from anychip.core.target import Target
from anychip.runtime.device import Device
from anychip.targets.cuda.targets import TARGETS
from anychip.targets.iree import IreeBackend


class CudaBackend(IreeBackend):
    name = "cuda"
    targets = TARGETS
    priority = 50

    def default_targets(self, arithmetic: Sequence[str]) -> Sequence[Target]:
        return [target for target in self.targets if target.name in ("cuda:sm_80", "cuda:sm_90")]

    def serves_torch(self, device_type: str, hip: bool) -> bool:
        return device_type == "cuda" and not hip

    def discover(self) -> Sequence[Device]:
        from anychip.targets.cuda.device import cards

        return cards()
