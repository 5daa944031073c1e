"""The Metal backend, for Apple's GPUs."""

from collections.abc import Sequence

from anychip.runtime.device import Device
from anychip.targets.iree import IreeBackend
from anychip.targets.metal.targets import TARGETS


class MetalBackend(IreeBackend):
    """The backend "metal"."""

    name = "metal"
    targets = TARGETS
    priority = 30

    def discover(self) -> Sequence[Device]:
        from anychip.targets.metal.device import gpus

        return gpus()
