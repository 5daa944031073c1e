"""The few calls that we make to AMD's HIP runtime ourselves."""

import ctypes
import functools
import sys


class _Properties(ctypes.Structure):
    """`hipDeviceProp_tR0600`, which is fixed from ROCm 6 on."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("limitsAndFeatures", ctypes.c_uint64 * 113),  # from uuid to hipReserved
        ("gcnArchName", ctypes.c_char * 256),
        ("rest", ctypes.c_uint64 * 7),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("amdhip64.dll" if sys.platform == "win32" else "libamdhip64.so")


def chip(ordinal: int) -> str:
    """A card's chip, such as "gfx942", without the features that HIP lists after it."""
    if (ask := getattr(_library(), "hipGetDevicePropertiesR0600", None)) is None:
        raise OSError("HIP is older than ROCm 6")
    if status := ask(ctypes.byref(properties := _Properties()), ordinal):
        raise OSError(f"HIP did not name the chip (status {status})")
    return str(properties.gcnArchName.decode().partition(":")[0])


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
