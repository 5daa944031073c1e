"""What surrounds all work on a device, on whichever thread."""

import re
import threading

from anychip.errors import DeviceError
from anychip.runtime import cuda, daemons
from anychip.runtime.devices import Device, brief
from anychip.runtime.opening import forget


class Lost(DeviceError):
    pass


class Guard:
    """Turns IREE's exceptions into ours. A class, since `contextmanager` would add a microsecond to every call."""

    def __init__(self, target: str, device: Device):
        self._where, self._device = f"{target} failed on {device}", device
        self._when_full = " Use smaller inputs, or free memory there."
        if device.backend == "vulkan" and not device.emulated:
            self._when_full += " Without Resizable BAR, which the firmware turns on, only 256 MB of a card can be used."

    def __enter__(self) -> None:
        daemons.enter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        daemons.leave()
        if isinstance(error, RuntimeError | ValueError | IndexError | MemoryError):
            advice = self._when_full if re.search("EXHAUSTED|OUT_OF_", str(error)) else ""
            if "DEVICE_LOST" in str(error):
                forget(self._device)
                raise Lost(f"{self._where}: {brief(error)}. Load the model again.") from error
            raise DeviceError(f"{self._where}: {brief(error)}.{advice}") from error


class _Entered(threading.local):
    def __init__(self) -> None:
        self.contexts: list[cuda.Current] = []


_entered = _Entered()


class _CudaGuard(Guard):
    """IREE 3.14 allocates and loads code in the calling thread's context, and sets only the opening thread's."""

    def __enter__(self) -> None:
        super().__enter__()
        try:
            (context := cuda.Current(self._device.ordinal)).__enter__()
        except RuntimeError as error:
            super().__exit__(None, error, None)
        _entered.contexts.append(context)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            _entered.contexts.pop().__exit__()
        except RuntimeError as failure:
            error = error or failure
        super().__exit__(kind, error, traceback)


def guard_for(target: str, device: Device) -> Guard:
    return (_CudaGuard if device.backend == "cuda" else Guard)(target, device)
