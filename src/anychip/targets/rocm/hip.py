"""The few calls that we make to AMD's HIP runtime ourselves."""

import ctypes
import functools
import re
import sys


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("amdhip64.dll" if sys.platform == "win32" else "libamdhip64.so")


def chip(ordinal: int) -> str:
    properties = ctypes.create_string_buffer(8192)
    status = _library().hipGetDeviceProperties(properties, ordinal)
    # The structure's layout changes between releases, but it holds just one such string.
    found = re.search(rb"gfx[0-9a-f]+", properties.raw)
    if status or found is None:
        raise OSError(f"HIP did not name the chip (status {status})")
    return found[0].decode()


def version() -> int:
    number = ctypes.c_int()
    if status := _library().hipRuntimeGetVersion(ctypes.byref(number)):
        raise OSError(f"HIP did not give its version (status {status})")
    return number.value


def free_bytes(ordinal: int) -> int:
    hip, free, total = _library(), ctypes.c_size_t(), ctypes.c_size_t()
    return 0 if hip.hipSetDevice(ordinal) or hip.hipMemGetInfo(ctypes.byref(free), ctypes.byref(total)) else free.value


def synchronize() -> None:
    _library().hipDeviceSynchronize()
