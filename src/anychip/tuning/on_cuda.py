"""Run one Triton kernel through NVIDIA's driver, with the arguments that IREE would give it."""

import ctypes
import weakref
from collections.abc import Mapping
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np

from anychip.dtypes import Array
from anychip.kernels.launch import Launch, Ptx
from anychip.runtime.cuda import call, context
from anychip.tuning.operands import RESULT

_MAX_DYNAMIC_SHARED_SIZE = 8  # a function's attribute
_LAUNCHES = 4  # in one timing, so that the later ones are queued while the first runs


class Card:
    def __init__(self, ordinal: int):
        call("cuInit", 0)
        call("cuCtxSetCurrent", context(ordinal))
        self._inputs: dict[int, _Memory] = {}  # by the identity of the array, which outlives the race

    def bind(self, launch: Launch, buffers: Mapping[str, Array], sizes: Mapping[str, int]) -> "_Run":
        inputs = [buffers[name] for name in launch.inputs]
        self._inputs |= {id(array): _Memory(array) for array in inputs if id(array) not in self._inputs}
        return _Run(launch, [self._inputs[id(array)] for array in inputs], buffers[RESULT], sizes)


class _Memory:
    def __init__(self, array: Array):
        self.address = c_uint64()
        call("cuMemAlloc_v2", byref(self.address), c_size_t(array.nbytes))
        weakref.finalize(self, call, "cuMemFree_v2", self.address).atexit = False
        call("cuMemcpyHtoD_v2", self.address, c_void_p(array.ctypes.data), c_size_t(array.nbytes))


class _Run:
    def __init__(self, launch: Launch, inputs: list[_Memory], zeros: Array, sizes: Mapping[str, int]):
        code, module, function = launch.code, c_void_p(), c_void_p()
        assert isinstance(code, Ptx)
        call("cuModuleLoadData", byref(module), code.text.encode())
        call("cuModuleGetFunction", byref(function), module, launch.name.encode())
        call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE, code.shared_memory)
        self._like, self._out = zeros, _Memory(zeros)
        scratch = [_Memory(np.zeros(launch.scratch(sizes), np.uint8))] if launch.scratch else []
        self._buffers = [*inputs, self._out, *scratch]
        self._values = [*(each.address for each in self._buffers), *(c_uint32(sizes[name]) for name in launch.sizes)]
        pointers = (c_void_p * len(self._values))(*map(ctypes.addressof, self._values))
        self._arguments = function, *launch.grid(sizes), code.threads, 1, 1, code.shared_memory, None, pointers, None
        self._events = c_void_p(), c_void_p()
        for event in self._events:
            call("cuEventCreate", byref(event), 0)

    def result(self) -> Array:
        call("cuLaunchKernel", *self._arguments)
        found = np.empty_like(self._like)
        call("cuMemcpyDtoH_v2", c_void_p(found.ctypes.data), self._out.address, c_size_t(found.nbytes))
        return found

    def seconds(self) -> float:
        (start, end), milliseconds = self._events, ctypes.c_float()
        call("cuLaunchKernel", *self._arguments)
        call("cuEventRecord", start, None)
        for _ in range(_LAUNCHES):
            call("cuLaunchKernel", *self._arguments)
        call("cuEventRecord", end, None)
        call("cuEventSynchronize", end)
        call("cuEventElapsedTime", byref(milliseconds), start, end)
        return milliseconds.value / 1e3 / _LAUNCHES
