"""Close some drivers' devices as the interpreter's last act, also those whose models are still open.

It cannot be sooner, since freeing a buffer after its device is a crash. Nor can it be left out: NVIDIA's Vulkan driver
shuts down with the process, and then crashes the threads of any device that is left.
"""

import codecs
import ctypes
import gc
import weakref
from typing import NoReturn

from anychip.runtime.iree import api
from anychip.support import forks

_devices: list[api.HalDevice] = []
_holders: dict[int, weakref.ref[object]] = {}


def close_last(hal: api.HalDevice) -> None:
    _devices.append(hal)


def empty_first(holder: object) -> None:
    """Have `holder` emptied before the devices close.

    `holder` keeps a device open, and a daemon thread may keep it for ever.
    """
    key, holders = id(holder), _holders
    holders[key] = weakref.ref(holder, lambda _: holders.pop(key, None))


class _Closer:
    """An object that closes the devices when it is freed.

    Codecs' error handlers are freed after every module, so this poses as one. By then it can use no global name.
    """

    def __init__(self) -> None:
        self._devices, self._holders = _devices, _holders
        self._objects, self._referents, self._is_tracked = gc.get_objects, gc.get_referents, gc.is_tracked
        self._type, self._id = type, id
        self._memory = api.MEMORY_HOLDERS
        self._leak = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))

    def __call__(self, error: UnicodeError) -> NoReturn:
        raise error

    def __del__(self) -> None:
        for holder in [reference() for reference in self._holders.copy().values()]:
            if holder is not None:
                holder.__dict__.clear()
        # Whatever still has a buffer, such as a kept traceback, must now never free it.
        found = self._objects() if self._devices else []
        seen: dict[int, object] = {}
        while found:
            new = {self._id(each): each for each in self._referents(*found) if not self._is_tracked(each)}
            found = [each for key, each in new.items() if key not in seen]
            seen |= new
            self._leak([each for each in found if self._type(each) in self._memory])
        self._devices.clear()


def _start_afresh() -> None:
    forks.leak(_devices.copy())
    _devices.clear()
    _holders.clear()


codecs.register_error("anychip.exits", _Closer())
forks.in_child(_start_afresh)
