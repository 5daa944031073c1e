"""Close Vulkan devices as the interpreter's last act, also those whose models are still open.

It cannot be sooner, since freeing a buffer after its device is a crash. Nor can it be left out: NVIDIA's driver shuts
down with the process, and then crashes the threads of any device that is left.
"""

import codecs
import weakref
from typing import Any, NoReturn

from anychip.runtime import forks

_devices: list[Any] = []
_holders: dict[int, weakref.ref[Any]] = {}


def close_last(hal: Any) -> None:
    _devices.append(hal)


def empty_first(holder: object, backend: str) -> None:
    """`holder` keeps a device open, and a daemon thread may keep it for ever."""
    if backend == "vulkan":
        key, holders = id(holder), _holders
        holders[key] = weakref.ref(holder, lambda _: holders.pop(key, None))


class _Closer:
    """Codecs' error handlers are freed after every module, so this poses as one. By then it can use no global name."""

    def __init__(self) -> None:
        self._devices, self._holders = _devices, _holders

    def __call__(self, error: UnicodeError) -> NoReturn:
        raise error

    def __del__(self) -> None:
        for holder in [reference() for reference in self._holders.copy().values()]:
            if holder is not None:
                holder.__dict__.clear()
        self._devices.clear()


def _start_afresh() -> None:
    forks.leak(_devices.copy())
    _devices.clear()
    _holders.clear()


codecs.register_error("anychip.exits", _Closer())
forks.in_child(_start_afresh)
