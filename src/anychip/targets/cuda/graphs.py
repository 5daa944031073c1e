"""A series of launches as one CUDA graph. Everything here needs the device's context to be current."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import byref, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from itertools import pairwise

from anychip.targets.cuda.driver import call, release_with

_MAX_DYNAMIC_SHARED_SIZE = 8  # a function's attribute
_PROGRAMMATIC = 1  # as an edge's port and as its type: the later kernel may start once the earlier one allows it


class Library:
    """PTX or machine code, on the card."""

    def __init__(self, ordinal: int, image: bytes):
        self._handle = c_void_p()
        call("cuModuleLoadData", byref(self._handle), image)
        release_with(self, ordinal, "cuModuleUnload", self._handle)

    def kernel(self, name: str, threads: tuple[int, ...], shared_memory: int) -> "Kernel":
        function = c_void_p()
        call("cuModuleGetFunction", byref(function), self._handle, name.encode())
        call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE, shared_memory)
        return Kernel(self, function, threads, shared_memory)


@dataclass(frozen=True)
class Kernel:
    library: Library
    function: c_void_p
    threads: tuple[int, ...]
    shared_memory: int


@dataclass(frozen=True)
class Node:
    kernel: Kernel
    grid: Sequence[int]
    arguments: Sequence[int]
    waits: bool = False  # as in `Ptx`


class _Parameters(ctypes.Structure):
    """The driver's `CUDA_KERNEL_NODE_PARAMS_v2`."""

    _fields_ = (
        ("function", c_void_p),
        ("shape", c_uint32 * 7),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


class Graph:
    def __init__(self, ordinal: int, nodes: Sequence[Node], timed: bool = False):
        """A `timed` graph has an event between its kernels, which keeps them apart."""
        graph, self._runnable = c_void_p(), c_void_p()
        call("cuGraphCreate", byref(graph), 0)
        release_with(self, ordinal, "cuGraphDestroy", graph)
        self._nodes = nodes  # which keep their kernels loaded
        self._handles, self._events = [c_void_p() for _ in nodes], list[c_void_p]()
        # Each argument has 64 bits. A narrower one is read from the lowest of them.
        self._values = [(c_uint64 * len(node.arguments))(*node.arguments) for node in nodes]
        starts = [(ctypes.addressof(values), len(values)) for values in self._values]
        self._pointers = [(c_void_p * count)(*range(start, start + 8 * count, 8)) for start, count in starts]
        self._parameters = [
            _Parameters(node.kernel.function, (*node.grid, *node.kernel.threads, node.kernel.shared_memory), address)
            for node, address in zip(nodes, map(ctypes.addressof, self._pointers), strict=True)
        ]
        chain = [(self._mark(graph), False)] if timed else []
        for node, handle, parameters in zip(nodes, self._handles, self._parameters, strict=True):
            call("cuGraphAddKernelNode_v2", byref(handle), graph, None, c_size_t(0), byref(parameters))
            chain += [(handle, False), (self._mark(graph), False)] if timed else [(handle, node.waits)]
        for event in self._events:
            release_with(self, ordinal, "cuEventDestroy_v2", event)
        for (before, _), (after, early) in pairwise(chain):
            if early:
                edge = (c_uint8 * 8)(_PROGRAMMATIC, 0, _PROGRAMMATIC)
                call("cuGraphAddDependencies_v2", graph, byref(before), byref(after), edge, c_size_t(1))
            else:
                call("cuGraphAddDependencies", graph, byref(before), byref(after), c_size_t(1))
        call("cuGraphInstantiateWithFlags", byref(self._runnable), graph, c_uint64(0))
        release_with(self, ordinal, "cuGraphExecDestroy", self._runnable)

    def _mark(self, graph: c_void_p) -> c_void_p:
        event, node = c_void_p(), c_void_p()
        call("cuEventCreate", byref(event), 0)
        self._events.append(event)
        call("cuGraphAddEventRecordNode", byref(node), graph, None, c_size_t(0), event)
        return node

    def change(self, changes: Iterable[tuple[int, int, int]]) -> None:
        """Each is a node, one of its arguments, and the new value."""
        changed = set()
        for node, argument, value in changes:
            self._values[node][argument] = value
            changed.add(node)
        for node in changed:
            call(
                "cuGraphExecKernelNodeSetParams_v2", self._runnable, self._handles[node], byref(self._parameters[node])
            )

    def launch(self, stream: c_void_p) -> None:
        call("cuGraphLaunch", self._runnable, stream)

    def milliseconds(self) -> list[float]:
        """Of each kernel of a timed graph, in the launch that has just ended."""
        return [elapsed(start, end) for start, end in pairwise(self._events)]


def elapsed(start: c_void_p, end: c_void_p) -> float:
    """Milliseconds between two events."""
    milliseconds = ctypes.c_float()
    call("cuEventElapsedTime", byref(milliseconds), start, end)
    return milliseconds.value
