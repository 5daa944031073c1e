"""What IREE 3.14's cache of buffers needs beside it, to be safe and to keep working."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable

from anychip.support import forks
from anychip.targets.rocm import hip

KEPT = 256  # buffers
_Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_DELETER_OFFSET = 56  # in DLPack's `DLManagedTensor`
_tensor_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Loans:
    """The results that other libraries hold on one card.

    A library lets go of a tensor as soon as it has queued its last read. The buffer must not return to the cache then,
    since the next call would write to it on another stream. So it is held until the card has been waited for.
    """

    def __init__(self, ordinal: int):
        self._ordinal, self._lock = ordinal, threading.Lock()
        self._returned: deque[int] = deque()
        self._deleters: dict[int, Callable[[int], None]] = {}  # IREE's own, by tensor
        self._on_return = _Deleter(self._returned.append)
        forks.leak(self._on_return)  # a tensor may outlive this module

    def watch(self, capsule: object) -> object:
        """Take over the deleter of one of IREE's DLPack capsules."""
        tensor = _tensor_in(capsule, b"dltensor")
        deleter = ctypes.c_void_p.from_address(tensor + _DELETER_OFFSET)
        self._deleters[tensor] = _Deleter(deleter.value or 0)
        deleter.value = ctypes.cast(self._on_return, ctypes.c_void_p).value
        return capsule

    def reclaim(self) -> None:
        """Free the buffers that have been let go of."""
        if not self._returned:
            return
        with self._lock:
            tensors = [self._returned.popleft() for _ in range(len(self._returned))]
        hip.synchronize(self._ordinal)
        for tensor in tensors:
            self._deleters.pop(tensor)(tensor)


class Occupancy:
    """How full one card's cache may be.

    The cache reuses only a buffer of exactly the right size, and never evicts one. Once it is full of the sizes of
    earlier calls, every call would allocate. So it is emptied first.
    """

    def __init__(self) -> None:
        self._buffers: dict[object, int] = {}  # by the kind of call

    def overflows_with(self, call: object, buffers: int) -> bool:
        """Count a call's buffers. After `True`, the caller empties the cache."""
        if call in self._buffers:
            return False
        is_full = sum(self._buffers.values()) + buffers > KEPT
        self._buffers = ({} if is_full else self._buffers) | {call: buffers}
        return is_full
