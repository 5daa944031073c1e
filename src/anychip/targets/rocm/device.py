"""AMD's cards, as devices."""

from typing import Any

from anychip.runtime.device import Device
from anychip.runtime.interop import dlpack
from anychip.runtime.iree.device import IreeDevice, discover
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.opening import Driver
from anychip.targets.rocm import hip


class _Memory(IreeMemory):
    def synchronize(self) -> None:
        hip.synchronize()


class RocmDevice(IreeDevice):
    """One AMD GPU."""

    driver = Driver(
        "hip",
        library=("libamdhip64.so", *(f"{at}libamdhip64.so.{n}" for at in ("", "/opt/rocm/lib/") for n in (7, 6))),
        # For each heap, the bytes and the buffers that are kept for reuse.
        allocators=(f"caching:device_local=*;{1 << 32};64,host_local=*;{1 << 28};16",),
        dlpack_type=dlpack.ROCM,
    )
    memory_type = _Memory
    max_batched_tokens = 4096

    def free_bytes(self) -> int:
        return hip.free_bytes(self.ordinal)


def cards() -> list[Device]:
    def describe(ordinal: int, info: dict[str, Any]) -> Device:
        chip = hip.chip(ordinal)
        return RocmDevice("rocm", ordinal, f"{info['name']}, {chip}, HIP {hip.version()}", frozenset({chip}))

    return discover(RocmDevice.driver, describe, "Install ROCm's HIP runtime.")
