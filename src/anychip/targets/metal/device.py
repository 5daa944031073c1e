"""Apple's GPUs, as devices."""

from anychip.runtime.device import Device
from anychip.runtime.iree.device import IreeDevice, discover
from anychip.runtime.iree.opening import Driver


class MetalDevice(IreeDevice):
    """One Apple GPU."""

    driver = Driver("metal")
    max_cache_bytes = 1 << 30  # the kernels' offsets have 32 bits

    def max_buffer_bytes(self) -> int:
        return (1 << 32) - 1


def gpus() -> list[Device]:
    return discover(MetalDevice.driver, lambda n, info: MetalDevice("metal", n, info["name"]), "Metal needs macOS.")
