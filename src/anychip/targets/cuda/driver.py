"""The few calls that we make to NVIDIA's driver ourselves. Handles and addresses are integers.

They go through ctypes. cuda-bindings would save under a microsecond of a call, but adds 20 ms to start-up and 30 MB
to an install. Its release 13, which PyTorch requires, also needs driver 580, and our code runs with CUDA 12.0's.
"""

import ctypes
import functools
import sys
import weakref
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint8, c_uint64, c_void_p
from typing import Any

from anychip.core.dtypes import Array

PER_THREAD_STREAM = 2
_COMPUTE_CAPABILITY = (75, 76)  # the attributes for its two digits
_EVENT_DISABLE_TIMING = 2
_RELEASES = {"CUDA 12.0": 12000, "CUDA 12.8": 12080}  # that our targets' PTX versions need


class KernelNodeParams(ctypes.Structure):
    """`CUDA_KERNEL_NODE_PARAMS_v2`."""

    _fields_ = (
        ("func", c_void_p),
        ("gridDim", c_uint * 3),
        ("blockDim", c_uint * 3),
        ("sharedMemBytes", c_uint),
        ("kernelParams", c_void_p),
        ("extra", c_void_p),
        ("kern", c_void_p),
        ("ctx", c_void_p),
    )


class GraphEdgeData(ctypes.Structure):
    """`CUgraphEdgeData`."""

    _fields_ = (("from_port", c_uint8), ("to_port", c_uint8), ("type", c_uint8), ("reserved", c_uint8 * 5))


_Handle, _Host, _Address = c_void_p, c_void_p, c_uint64
_Handles, _Int = POINTER(_Handle), POINTER(c_int)
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_Int,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (_Int, c_int),
    "cuDeviceGetAttribute": (_Int, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_Handles, c_int),
    "cuCtxGetCurrent": (_Handles,),
    "cuCtxSetCurrent": (_Handle,),
    "cuCtxPushCurrent_v2": (_Handle,),
    "cuCtxPopCurrent_v2": (_Handles,),
    "cuCtxSynchronize": (),
    "cuStreamSynchronize": (_Handle,),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemAlloc_v2": (_Handles, c_size_t),
    "cuMemFree_v2": (_Address,),
    "cuMemHostAlloc": (_Handles, c_size_t, c_uint),
    "cuMemFreeHost": (_Host,),
    "cuMemsetD8_v2": (_Address, c_uint8, c_size_t),
    "cuMemcpyHtoD_v2": (_Address, _Host, c_size_t),
    "cuMemcpyDtoH_v2": (_Host, _Address, c_size_t),
    "cuMemcpyHtoDAsync_v2": (_Address, _Host, c_size_t, _Handle),
    "cuMemcpyDtoHAsync_v2": (_Host, _Address, c_size_t, _Handle),
    "cuMemcpyDtoDAsync_v2": (_Address, _Address, c_size_t, _Handle),
    "cuEventCreate": (_Handles, c_uint),
    "cuEventRecord": (_Handle, _Handle),
    "cuEventSynchronize": (_Handle,),
    "cuEventElapsedTime": (POINTER(c_float), _Handle, _Handle),
    "cuEventDestroy_v2": (_Handle,),
    "cuModuleLoadData": (_Handles, c_char_p),
    "cuModuleGetFunction": (_Handles, _Handle, c_char_p),
    "cuModuleUnload": (_Handle,),
    "cuFuncSetAttribute": (_Handle, c_int, c_int),
    "cuLaunchKernel": (_Handle, *[c_uint] * 7, _Handle, _Host, _Host),
    "cuGraphCreate": (_Handles, c_uint),
    "cuGraphAddKernelNode_v2": (_Handles, _Handle, _Handles, c_size_t, POINTER(KernelNodeParams)),
    "cuGraphAddEventRecordNode": (_Handles, _Handle, _Handles, c_size_t, _Handle),
    "cuGraphAddDependencies": (_Handle, _Handles, _Handles, c_size_t),
    "cuGraphAddDependencies_v2": (_Handle, _Handles, _Handles, POINTER(GraphEdgeData), c_size_t),
    "cuGraphInstantiateWithFlags": (_Handles, _Handle, c_uint64),
    "cuGraphExecKernelNodeSetParams_v2": (_Handle, _Handle, POINTER(KernelNodeParams)),
    "cuGraphLaunch": (_Handle, _Handle),
    "cuGraphExecDestroy": (_Handle,),
    "cuGraphDestroy": (_Handle,),
}


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def _function(name: str) -> Any:
    """A function of the driver. Each is looked up when it is first needed, since an older driver lacks some."""
    function = _library()[name]
    function.argtypes = _PARAMETERS[name]
    return function


def call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        _function("cuGetErrorName")(status, byref(text := c_char_p()))
        raise RuntimeError(f"{name} failed with {(text.value or b'').decode() or status}")


def create(name: str, *arguments: Any) -> int:
    """Call a function that gives a handle or an address through its first parameter."""
    call(name, handle := _Handle(), *arguments)
    return handle.value or 0


def _integer(name: str, *arguments: int) -> int:
    call(name, value := c_int(), *arguments)
    return value.value


def attribute(ordinal: int, number: int) -> int:
    return _integer("cuDeviceGetAttribute", number, _integer("cuDeviceGet", ordinal))


def architecture(ordinal: int) -> int:
    major, minor = (attribute(ordinal, number) for number in _COMPUTE_CAPABILITY)
    return 10 * major + minor


def describe(ordinal: int) -> tuple[str, frozenset[str]]:
    """The driver's version, and the architectures whose PTX the card runs: its own `a` variant, and all older ones."""
    call("cuInit", 0)
    arch, version = architecture(ordinal), _integer("cuDriverGetVersion")
    features = {f"sm_{arch}a", *(f"sm_{older}" for older in range(50, arch + 1))}
    features |= {release for release, number in _RELEASES.items() if version >= number}
    return f"sm_{arch}, CUDA {version // 1000}.{version % 1000 // 10}", frozenset(features)


@functools.cache
def context(ordinal: int) -> int:
    return create("cuDevicePrimaryCtxRetain", _integer("cuDeviceGet", ordinal))


class CurrentContext:
    """Makes a device's context the thread's current one.

    A thread that had none keeps it, to free buffers with, unless that would change a library's default device there.
    """

    def __init__(self, ordinal: int):
        self._ordinal, self._context = ordinal, context(ordinal)

    def __enter__(self) -> None:
        found, self._pushed = _Handle(), False
        call("cuCtxGetCurrent", byref(found))
        if found.value != self._context:
            self._pushed = bool(found.value or (self._ordinal and sys.modules.keys() & {"torch", "cupy"}))
            call("cuCtxPushCurrent_v2" if self._pushed else "cuCtxSetCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        if self._pushed:
            call("cuCtxPopCurrent_v2", None)


class Event:
    """A CUDA event."""

    def __init__(self, ordinal: int, timed: bool = False):
        self.handle = create("cuEventCreate", 0 if timed else _EVENT_DISABLE_TIMING)
        release_with(self, ordinal, "cuEventDestroy_v2", self.handle)

    def record(self, stream: int) -> None:
        call("cuEventRecord", self.handle, stream)

    def wait(self) -> None:
        call("cuEventSynchronize", self.handle)

    def milliseconds_since(self, start: "Event") -> float:
        call("cuEventElapsedTime", elapsed := c_float(), start.handle, self.handle)
        return elapsed.value


def _call_on(ordinal: int, name: str, *arguments: Any) -> None:
    with CurrentContext(ordinal):
        call(name, *arguments)


def release_with(owner: object, ordinal: int, name: str, handle: int) -> None:
    """Call `name` on `handle` once `owner` is gone, which may be on any thread, and after a fault or a fork."""

    def release() -> None:
        with suppress(RuntimeError):
            _call_on(ordinal, name, handle)

    weakref.finalize(owner, release).atexit = False


def synchronize(ordinal: int) -> None:
    _call_on(ordinal, "cuCtxSynchronize")


def read(ordinal: int, address: int, into: Array) -> None:
    """Takes 10 µs, where a copy through IREE's queue takes ten times that."""
    _call_on(ordinal, "cuMemcpyDtoH_v2", into.ctypes.data, address, into.nbytes)


def free_bytes(ordinal: int) -> int:
    _call_on(ordinal, "cuMemGetInfo_v2", free := c_size_t(), c_size_t())
    return free.value
