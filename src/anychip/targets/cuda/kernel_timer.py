"""Run one Triton kernel through NVIDIA's driver, as a replayed call would."""

from collections.abc import Mapping

import numpy as np

from anychip.core.dtypes import Array
from anychip.core.sizes import ceil_div
from anychip.kernels.launch import Launch, Ptx
from anychip.kernels.timing import RESULT
from anychip.runtime.device import Device
from anychip.targets.cuda.driver import Event, call, context, create, release_with
from anychip.targets.cuda.graphs import Graph, Library, Node
from anychip.weights.layouts import PLAIN

_STREAM = 0  # the default one, with which plain copies are in order
_COLD_BYTES = 1 << 26  # of copies of the weights that launches take turns with, since in a model they are not in cache
_MAX_LAUNCHES, _TIMING = 48, 4e-4  # in one timing, and the seconds that it should last
_PIECES, _PIECE = 64, 1 << 12  # of a large result that are compared, and the elements in each


class CudaKernelTimer:
    """The `KernelTimer` for NVIDIA's GPUs."""

    max_elements, turn_seconds = 1 << 26, 0.01

    def __init__(self, device: Device):
        call("cuInit", 0)
        call("cuCtxSetCurrent", context(device.ordinal))
        self._ordinal = device.ordinal
        self._copies: dict[int, list[_Memory]] = {}  # by the identity of the array, which outlives the race

    def bind(self, launch: Launch, buffers: Mapping[str, Array], sizes: Mapping[str, int]) -> "_CudaKernel":
        for name in (*launch.inputs, RESULT):
            if id(array := buffers[name]) not in self._copies:
                count = min(ceil_div(_COLD_BYTES, array.nbytes), _MAX_LAUNCHES) if name == "weight" else 1
                copies = self._copies[id(array)] = [_Memory(self._ordinal, array.nbytes) for _ in range(count)]
                data = launch.layouts[name].pack(array) if launch.layouts.get(name, PLAIN) != PLAIN else array
                for copy in copies if name != RESULT else ():
                    call("cuMemcpyHtoD_v2", copy.address, data.ctypes.data, data.nbytes)
        memory = [self._copies[id(buffers[name])] for name in (*launch.inputs, RESULT)]
        return _CudaKernel(self._ordinal, launch, memory, buffers[RESULT], sizes)


class _Memory:
    def __init__(self, ordinal: int, size: int):
        self.address = create("cuMemAlloc_v2", size)
        release_with(self, ordinal, "cuMemFree_v2", self.address)


class _CudaKernel:
    def __init__(
        self, ordinal: int, launch: Launch, memory: list[list[_Memory]], like: Array, sizes: Mapping[str, int]
    ):
        code = launch.code
        assert isinstance(code, Ptx)
        kernel = Library(ordinal, code.image).kernel(launch.name, (code.threads, 1, 1), code.shared_memory)
        self._like, (self._out,) = like, memory[-1]
        self._memory = [*memory, [_Memory(ordinal, launch.scratch(sizes))]] if launch.scratch else memory
        self._events = Event(ordinal, timed=True), Event(ordinal, timed=True)

        def node(turn: int) -> Node:
            addresses = [copies[turn % len(copies)].address for copies in self._memory]
            return Node(kernel, launch.grid(sizes), [*addresses, *(sizes[name] for name in launch.sizes)], code.waits)

        self._graph, self._launches = Graph(ordinal, [node(0)]), 1
        self._launches = min(max(round(_TIMING / min(self.seconds(), self.seconds())), 2), _MAX_LAUNCHES)
        self._graph = Graph(ordinal, [node(turn) for turn in range(self._launches)])

    def result(self) -> Array:
        """All of a small one, and evenly spread pieces of a large one, with its start and its end."""
        call("cuMemsetD8_v2", self._out.address, 255, self._like.nbytes)
        self._graph.launch(_STREAM)
        size, whole = self._like.size, self._like.size <= _PIECES * _PIECE
        found = np.empty((1, size) if whole else (_PIECES, _PIECE), self._like.dtype)
        for piece, start in zip(found, np.linspace(0, size - found.shape[1], len(found)).astype(int), strict=True):
            source = self._out.address + int(start) * found.itemsize
            call("cuMemcpyDtoH_v2", piece.ctypes.data, source, piece.nbytes)
        return found

    def seconds(self) -> float:
        start, end = self._events
        start.record(_STREAM)
        self._graph.launch(_STREAM)
        end.record(_STREAM)
        end.wait()
        return end.milliseconds_since(start) / 1e3 / self._launches
