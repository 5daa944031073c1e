"""The ROCm backend, for AMD's GPUs."""

from collections.abc import Sequence

from anychip.core.target import Target
from anychip.runtime.device import Device
from anychip.targets.iree import IreeBackend
from anychip.targets.rocm.targets import TARGETS


class RocmBackend(IreeBackend):
    """The backend "rocm"."""

    name = "rocm"
    targets = TARGETS
    priority = 40

    def default_targets(self, arithmetic: Sequence[str]) -> Sequence[Target]:
        return [target for target in self.targets if target.name == "rocm:gfx942"]

    def serves_torch(self, device_type: str, hip: bool) -> bool:
        return device_type == "cuda" and hip

    def discover(self) -> Sequence[Device]:
        from anychip.targets.rocm.device import cards

        return cards()
