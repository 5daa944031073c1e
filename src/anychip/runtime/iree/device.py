"""The base class of the devices that IREE drives. A backend's own subclass says where it differs."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from anychip.artifact.manifest import Entry, Module
from anychip.core.dtypes import Array
from anychip.errors import DeviceError
from anychip.runtime.device import Device, Guard, Memory
from anychip.runtime.iree import api, exits
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.iree.guard import IreeGuard, brief
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.opening import Driver, hal_driver, open_device


class IreeDevice(Device):
    """A device that one of IREE's HAL drivers runs."""

    driver: ClassVar[Driver]
    memory_type: ClassVar[type[IreeMemory]] = IreeMemory
    executable_type: ClassVar[type[IreeExecutable]] = IreeExecutable

    def open(self, threads: int | None) -> IreeMemory:
        return self.memory_type(open_device(self, self.driver))

    def load(
        self, memory: Memory[Any], entry: Entry, module: Module, code: Array, weights: Mapping[str, Array]
    ) -> IreeExecutable:
        assert isinstance(memory, IreeMemory)
        return self.executable_type(memory, entry, module, code, weights)

    def guard(self, target: str) -> Guard:
        return IreeGuard(self, self.driver, target)

    def track(self, holder: object) -> None:
        if self.driver.closes_at_exit:
            exits.empty_first(holder)


def discover(driver: Driver, describe: Callable[[int, dict[str, Any]], Device], advice: str) -> list[Device]:
    """The driver's devices. `describe` gets each one's ordinal and IREE's record of it; `advice` ends an error."""
    if driver.name not in api.driver_names():
        raise DeviceError(f"This build of IREE's runtime has no {driver.name} driver. {advice}")
    try:
        found = [describe(*each) for each in enumerate(hal_driver(driver).query_available_devices())]
    except (RuntimeError, ValueError, OSError) as error:
        raise DeviceError(f"{brief(error).partition(';')[0]}. {advice}") from error
    if not found:
        raise DeviceError(f"The driver reports no device. {advice}")
    return found
