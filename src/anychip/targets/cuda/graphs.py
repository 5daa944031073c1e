"""A series of launches as one CUDA graph. Everything here needs the device's context to be current."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import c_uint64, c_void_p
from itertools import pairwise
from typing import NamedTuple

from anychip.targets.cuda.driver import Event, GraphEdgeData, KernelNodeParams, call, create, release_with

_MAX_DYNAMIC_SHARED_SIZE = 8  # a function's attribute
_PROGRAMMATIC = GraphEdgeData(from_port=1, type=1)  # the later kernel may start once the earlier one allows it


class Library:
    """PTX or machine code, on the card."""

    def __init__(self, ordinal: int, image: bytes):
        self._handle = create("cuModuleLoadData", image)
        release_with(self, ordinal, "cuModuleUnload", self._handle)

    def kernel(self, name: str, threads: tuple[int, ...], shared_memory: int) -> "Kernel":
        function = create("cuModuleGetFunction", self._handle, name.encode())
        call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE, shared_memory)
        return Kernel(self, function, threads, shared_memory)


class Kernel(NamedTuple):
    """A loaded kernel, with its block size."""

    library: Library
    function: int
    threads: tuple[int, ...]
    shared_memory: int


class Node(NamedTuple):
    """One kernel launch in a graph."""

    kernel: Kernel
    grid: Sequence[int]
    arguments: Sequence[int]
    early: bool = False  # it may start before the previous kernel ends, since it waits for that itself


def launch_each(nodes: Sequence[Node], stream: int) -> None:
    """Launch kernels without a graph. The driver has copied a kernel's arguments when the call returns."""
    values = (c_uint64 * max((len(node.arguments) for node in nodes), default=0))()
    start = ctypes.addressof(values)
    pointers = (c_void_p * len(values))(*range(start, start + 8 * len(values), 8))
    for kernel, grid, arguments, _ in nodes:
        values[: len(arguments)] = list(arguments)
        call("cuLaunchKernel", kernel.function, *grid, *kernel.threads, kernel.shared_memory, stream, pointers, None)


class Graph:
    """An instantiated CUDA graph."""

    def __init__(self, ordinal: int, nodes: Sequence[Node], timed: bool = False):
        """A `timed` graph has an event between its kernels, which keeps them apart."""
        graph = create("cuGraphCreate", 0)
        release_with(self, ordinal, "cuGraphDestroy", graph)
        self._nodes = nodes  # which keep their kernels loaded
        # Each argument has 64 bits. A narrower one is read from the lowest of them.
        self._values = [(c_uint64 * len(node.arguments))(*node.arguments) for node in nodes]
        starts = [(ctypes.addressof(values), len(values)) for values in self._values]
        self._pointers = [(c_void_p * count)(*range(start, start + 8 * count, 8)) for start, count in starts]
        self._parameters = [
            KernelNodeParams(kernel.function, tuple(grid), kernel.threads, kernel.shared_memory, address)
            for (kernel, grid, *_), address in zip(nodes, map(ctypes.addressof, self._pointers), strict=True)
        ]
        self._handles = [create("cuGraphAddKernelNode_v2", graph, None, 0, each) for each in self._parameters]
        self._events = [Event(ordinal, timed=True) for _ in range(len(nodes) + 1 if timed else 0)]
        chain = [
            (c_void_p(handle), node.early and not timed) for handle, node in zip(self._handles, nodes, strict=True)
        ]
        for n, event in enumerate(self._events):
            chain.insert(2 * n, (c_void_p(create("cuGraphAddEventRecordNode", graph, None, 0, event.handle)), False))
        for (before, _), (after, early) in pairwise(chain):
            if early:
                call("cuGraphAddDependencies_v2", graph, before, after, _PROGRAMMATIC, 1)
            else:
                call("cuGraphAddDependencies", graph, before, after, 1)
        self._runnable = create("cuGraphInstantiateWithFlags", graph, 0)
        release_with(self, ordinal, "cuGraphExecDestroy", self._runnable)

    def change(self, changes: Iterable[tuple[int, int, int]]) -> None:
        """Update arguments. Each change is a node, one of its arguments, and the new value."""
        changed = set()
        for node, argument, value in changes:
            self._values[node][argument] = value
            changed.add(node)
        for node in changed:
            call("cuGraphExecKernelNodeSetParams_v2", self._runnable, self._handles[node], self._parameters[node])

    def launch(self, stream: int) -> None:
        call("cuGraphLaunch", self._runnable, stream)

    def milliseconds(self) -> list[float]:
        """The time of each kernel of a timed graph, in the launch that has just ended."""
        return [end.milliseconds_since(start) for start, end in pairwise(self._events)]
