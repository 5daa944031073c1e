"""Run one Triton kernel through NVIDIA's driver, as a replayed call would."""

from collections.abc import Mapping
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

from anychip.core.dtypes import Array
from anychip.core.sizes import ceil_div
from anychip.kernels.launch import Launch, Ptx
from anychip.targets.cuda.driver import call, context, release_with
from anychip.targets.cuda.graphs import Graph, Library, Node, elapsed
from anychip.tuning.operands import RESULT
from anychip.weights.layouts import PLAIN

_COLD_BYTES = 1 << 26  # of copies of the weights that launches take turns with, since in a model they are not in cache
_MOST_LAUNCHES, _TIMING = 48, 4e-4  # in one timing, and the seconds that it should last
_PIECES, _PIECE = 64, 1 << 12  # of a large result that are compared, and the elements in each


class Card:
    def __init__(self, ordinal: int):
        call("cuInit", 0)
        call("cuCtxSetCurrent", context(ordinal))
        self._ordinal = ordinal
        self._copies: dict[int, list[_Memory]] = {}  # by the identity of the array, which outlives the race

    def bind(self, launch: Launch, buffers: Mapping[str, Array], sizes: Mapping[str, int]) -> "_Run":
        for name in (*launch.inputs, RESULT):
            if id(array := buffers[name]) not in self._copies:
                count = min(ceil_div(_COLD_BYTES, array.nbytes), _MOST_LAUNCHES) if name == "weight" else 1
                copies = self._copies[id(array)] = [_Memory(self._ordinal, array.nbytes) for _ in range(count)]
                data = launch.layouts[name].pack(array) if launch.layouts.get(name, PLAIN) != PLAIN else array
                for copy in copies if name != RESULT else ():
                    call("cuMemcpyHtoD_v2", copy.address, c_void_p(data.ctypes.data), c_size_t(data.nbytes))
        memory = [self._copies[id(buffers[name])] for name in (*launch.inputs, RESULT)]
        return _Run(self._ordinal, launch, memory, buffers[RESULT], sizes)


class _Memory:
    def __init__(self, ordinal: int, size: int):
        self.address = c_uint64()
        call("cuMemAlloc_v2", byref(self.address), c_size_t(size))
        release_with(self, ordinal, "cuMemFree_v2", self.address)


class _Run:
    def __init__(
        self, ordinal: int, launch: Launch, memory: list[list[_Memory]], like: Array, sizes: Mapping[str, int]
    ):
        code = launch.code
        assert isinstance(code, Ptx)
        kernel = Library(ordinal, code.image).kernel(launch.name, (code.threads, 1, 1), code.shared_memory)
        self._like, (self._out,) = like, memory[-1]
        self._memory = [*memory, [_Memory(ordinal, launch.scratch(sizes))]] if launch.scratch else memory
        self._events = c_void_p(), c_void_p()
        for event in self._events:
            call("cuEventCreate", byref(event), 0)

        def node(turn: int) -> Node:
            addresses = [copies[turn % len(copies)].address.value for copies in self._memory]
            return Node(kernel, launch.grid(sizes), [*addresses, *(sizes[name] for name in launch.sizes)], code.waits)

        self._graph, self._launches = Graph(ordinal, [node(0)]), 1
        self._launches = min(max(round(_TIMING / min(self.seconds(), self.seconds())), 2), _MOST_LAUNCHES)
        self._graph = Graph(ordinal, [node(turn) for turn in range(self._launches)])

    def result(self) -> Array:
        """All of a small one, and evenly spread pieces of a large one, with its start and its end."""
        call("cuMemsetD8_v2", self._out.address, 255, c_size_t(self._like.nbytes))
        self._graph.launch(c_void_p())
        size, whole = self._like.size, self._like.size <= _PIECES * _PIECE
        found = np.empty((1, size) if whole else (_PIECES, _PIECE), self._like.dtype)
        for piece, start in zip(found, np.linspace(0, size - found.shape[1], len(found)).astype(int), strict=True):
            source = c_uint64(self._out.address.value + int(start) * found.itemsize)
            call("cuMemcpyDtoH_v2", c_void_p(piece.ctypes.data), source, c_size_t(piece.nbytes))
        return found

    def seconds(self) -> float:
        start, end = self._events
        call("cuEventRecord", start, None)
        self._graph.launch(c_void_p())
        call("cuEventRecord", end, None)
        call("cuEventSynchronize", end)
        return elapsed(start, end) / 1e3 / self._launches
