"""The guard for IREE's devices, and IREE's errors in few words."""

import re

from anychip.errors import DeviceError
from anychip.runtime.device import Device, DeviceLost, Guard
from anychip.runtime.iree import daemons
from anychip.runtime.iree.opening import Driver, forget


def brief(error: Exception) -> str:
    """IREE's message without its source position, its status code and its trail of calls."""
    line = str(error).strip().partition("\n")[0]
    line = re.sub(r"; while (invoking|calling) .*", "", line)
    line = re.sub(r"^.*?:\d+: ([A-Z_]+; )?", "", line).rstrip(": ")
    return line if len(line) <= 300 else f"{line[:300]}..."


class IreeGuard(Guard):
    """The guard of an IREE device. It also keeps daemon threads out of IREE once the interpreter ends."""

    def __init__(self, device: Device, driver: Driver, target: str, when_full: str = ""):
        """`when_full` is more advice for a device that is out of memory."""
        super().__init__(device, target)
        self._device, self._driver = device, driver
        self._when_full = f" Use smaller inputs, or free memory there. {when_full}".rstrip()

    def __enter__(self) -> None:
        daemons.enter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        daemons.leave()
        if isinstance(error, RuntimeError | ValueError | IndexError | MemoryError):
            advice = self._when_full if re.search("EXHAUSTED|OUT_OF_", str(error)) else ""
            if "DEVICE_LOST" in str(error):
                forget(self._device, self._driver)
                raise DeviceLost(f"{self._where}: {brief(error)}. Load the model again.") from error
            raise DeviceError(f"{self._where}: {brief(error)}.{advice}") from error
