"""Apple's GPUs, as devices."""

import platform
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from anychip.artifact.manifest import Entry, Module
from anychip.core.dtypes import Array
from anychip.errors import DeviceError
from anychip.runtime.device import Device, Memory
from anychip.runtime.iree.device import IreeDevice, discover
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.iree.opening import Driver
from anychip.targets.metal.executables import with_sources
from anychip.targets.metal.safe_math import MIN_DARWIN, MIN_MACOS, with_safe_math


class MetalDevice(IreeDevice):
    """One Apple GPU."""

    driver = Driver("metal")
    max_cache_bytes = 1 << 30  # the kernels' offsets have 32 bits

    def load(
        self, memory: Memory[Any], entry: Entry, module: Module, code: Array, weights: Mapping[str, Array]
    ) -> IreeExecutable:
        """Fast math is turned off here and not in the compiler, so that files of every release get that."""
        safe = np.frombuffer(with_sources(code, with_safe_math), np.uint8)
        return super().load(memory, entry, module, safe, weights)

    def max_buffer_bytes(self) -> int:
        return (1 << 32) - 1


def gpus() -> list[Device]:
    advice = f"Metal needs macOS {MIN_MACOS} or later."
    # The kernel's version is asked for, since macOS gives a false one of its own to a Python that was built earlier.
    if sys.platform == "darwin" and int(platform.release().partition(".")[0]) < MIN_DARWIN:
        raise DeviceError(f"This macOS would compile the shaders with fast math, which gives wrong results. {advice}")
    system = f"Darwin {platform.release()}"  # which has the compiler and the driver
    return discover(MetalDevice.driver, lambda n, info: MetalDevice("metal", n, f"{info['name']}, {system}"), advice)
