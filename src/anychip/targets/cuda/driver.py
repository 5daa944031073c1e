"""The few calls that we make to NVIDIA's driver ourselves."""

import ctypes
import functools
import sys
import weakref
from contextlib import suppress
from typing import Any

from anychip.core.dtypes import Array

PER_THREAD_STREAM = ctypes.c_void_p(2)
_COMPUTE_CAPABILITY = (75, 76)  # the attributes for its two digits
_RELEASES = {"CUDA 12.0": 12000, "CUDA 12.8": 12080}  # that our targets' PTX versions need


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(text))
        raise RuntimeError(f"{name} failed with {(text.value or b'').decode() or status}")


def describe(ordinal: int) -> tuple[str, frozenset[str]]:
    """The driver's version, and the architectures whose PTX the card runs: its own `a` variant, and all older ones."""
    handle, major, minor, version = (ctypes.c_int() for _ in range(4))
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(handle), ordinal)
    for digit, attribute in zip((major, minor), _COMPUTE_CAPABILITY, strict=True):
        call("cuDeviceGetAttribute", ctypes.byref(digit), attribute, handle)
    call("cuDriverGetVersion", ctypes.byref(version))
    arch = 10 * major.value + minor.value
    features = {f"sm_{arch}a", *(f"sm_{older}" for older in range(50, arch + 1))}
    features |= {release for release, number in _RELEASES.items() if version.value >= number}
    return f"sm_{arch}, CUDA {version.value // 1000}.{version.value % 1000 // 10}", frozenset(features)


@functools.cache
def context(ordinal: int) -> ctypes.c_void_p:
    handle, primary = ctypes.c_int(), ctypes.c_void_p()
    call("cuDeviceGet", ctypes.byref(handle), ordinal)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(primary), handle)
    return primary


class Current:
    """Makes a device's context the thread's current one.

    A thread that had none keeps it, to free buffers with, unless that would change a library's default device there.
    """

    def __init__(self, ordinal: int):
        self._ordinal, self._context = ordinal, context(ordinal)

    def __enter__(self) -> None:
        found, self._pushed = ctypes.c_void_p(), False
        call("cuCtxGetCurrent", ctypes.byref(found))
        if found.value != self._context.value:
            self._pushed = bool(found.value or (self._ordinal and sys.modules.keys() & {"torch", "cupy"}))
            call("cuCtxPushCurrent_v2" if self._pushed else "cuCtxSetCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        if self._pushed:
            call("cuCtxPopCurrent_v2", None)


def _call_on(ordinal: int, name: str, *arguments: Any) -> None:
    with Current(ordinal):
        call(name, *arguments)


def release_with(owner: object, ordinal: int, name: str, handle: Any) -> None:
    """Call `name` on `handle` once `owner` is gone, which may be on any thread, and after a fault or a fork."""

    def release() -> None:
        with suppress(RuntimeError):
            _call_on(ordinal, name, handle)

    weakref.finalize(owner, release).atexit = False


def synchronize(ordinal: int) -> None:
    _call_on(ordinal, "cuCtxSynchronize")


def read(ordinal: int, address: int, into: Array) -> None:
    """Takes 10 µs, where a copy through IREE's queue takes ten times that."""
    host = ctypes.c_void_p(into.ctypes.data)
    _call_on(ordinal, "cuMemcpyDtoH_v2", host, ctypes.c_uint64(address), ctypes.c_size_t(into.nbytes))


def free_bytes(ordinal: int) -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call_on(ordinal, "cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value
