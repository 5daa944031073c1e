"""The few calls that we make to AMD's HIP runtime ourselves."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_NAME = "amdhip64.dll" if sys.platform == "win32" else "libamdhip64.so"


class _Properties(ctypes.Structure):
    """`hipDeviceProp_tR0600`, which is fixed from ROCm 6 on."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("limitsAndFeatures", ctypes.c_uint64 * 113),  # from uuid to hipReserved
        ("gcnArchName", ctypes.c_char * 256),
        ("rest", ctypes.c_uint64 * 7),
    )


def chosen_files() -> list[str]:
    """Those that IREE_HIP_DYLIB_PATH names. It lists folders, and files after "file:", with semicolons between."""
    places = filter(None, os.environ.get("IREE_HIP_DYLIB_PATH", "").split(";"))
    return [place.removeprefix("file:") if place.startswith("file:") else f"{place}/{_NAME}" for place in places]


@functools.cache
def _library() -> ctypes.CDLL:
    """The one that IREE uses."""
    *others, last = chosen_files() or [_NAME]
    for file in others:
        with suppress(OSError):
            return ctypes.CDLL(file)
    return ctypes.CDLL(last)


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"{function} failed with status {status}")


def chip(ordinal: int) -> str:
    """A card's chip, such as "gfx942", without the features that HIP lists after it."""
    if (ask := getattr(_library(), "hipGetDevicePropertiesR0600", None)) is None:
        raise OSError("HIP is older than ROCm 6")
    if status := ask(ctypes.byref(properties := _Properties()), ordinal):
        raise OSError(f"HIP did not name the chip (status {status})")
    return str(properties.gcnArchName.decode().partition(":")[0])


def version() -> int:
    _call("hipRuntimeGetVersion", ctypes.byref(number := ctypes.c_int()))
    return number.value


def select(ordinal: int) -> int:
    """Make a card this thread's current one, and return the one that was. PyTorch shares that setting."""
    _call("hipGetDevice", ctypes.byref(before := ctypes.c_int()))
    if before.value != ordinal:
        _call("hipSetDevice", ordinal)
    return before.value


@contextmanager
def selected(ordinal: int) -> Iterator[None]:
    before = select(ordinal)
    try:
        yield
    finally:
        select(before)


def free_bytes(ordinal: int) -> int:
    """Zero if HIP does not tell."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with suppress(RuntimeError), selected(ordinal):
        _call("hipMemGetInfo", ctypes.byref(free), ctypes.byref(total))
    return free.value


def synchronize(ordinal: int) -> None:
    """Wait for all the work on a card, of every library."""
    with selected(ordinal):
        _call("hipDeviceSynchronize")
