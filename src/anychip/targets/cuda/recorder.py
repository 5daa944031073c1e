"""Record a launch plan's commands as a CUDA graph. Copies and fills become kernels, and are rebound like the rest."""

import ctypes
import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from anychip.artifact.launch_plan import Command, Copy, Launch, LaunchPlan, Place
from anychip.core.dtypes import Array
from anychip.core.sizes import ceil_div
from anychip.runtime.device import Timings
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.iree.recorder import IreeRecorder
from anychip.targets.cuda import copy_kernels, driver
from anychip.targets.cuda.driver import Event, call
from anychip.targets.cuda.graphs import Graph, Kernel, Library, Node, launch_each


class CudaRecorder(IreeRecorder):
    """The `Recorder` that makes CUDA graphs."""

    stream = driver.PER_THREAD_STREAM

    def __init__(self, executable: IreeExecutable, plan: LaunchPlan):
        super().__init__(executable, plan)
        self._code, self._ordinal = executable.code, executable.memory.device.ordinal
        self._libraries: dict[int | None, Library] = {}  # by where their images start
        self._kernels: dict[str, Kernel] = {}

    def record(self, commands: Sequence[Command], addresses: list[int], timed: bool) -> "_BoundGraph":
        launches = list(map(_as_launch, commands))
        return _BoundGraph(self._ordinal, self.nodes(launches, addresses), timed, launches, addresses)

    def prepare(self, commands: Sequence[Command], addresses: list[int]) -> "_LateGraph":
        return _LateGraph(self, list(map(_as_launch, commands)), addresses)

    def nodes(self, launches: Sequence[Launch], addresses: list[int]) -> list[Node]:
        return [
            Node(
                self._kernels.get(launch.kernel) or self._load(launch.kernel),
                launch.grid,
                [*[addresses[place.buffer] + place.offsets[0] for place in launch.buffers], *launch.constants],
                launch.early,
            )
            for launch in launches
        ]

    def _load(self, name: str) -> Kernel:
        own = self._plan.kernels.get(name)
        if (start := own.image_offset if own else None) not in self._libraries:
            image = self._code[start:][: own.image_size].tobytes() if own else copy_kernels.IMAGE
            self._libraries[start] = Library(self._ordinal, image)
        threads, shared_memory = (own.threads, own.shared_memory) if own else ((copy_kernels.THREADS, 1, 1), 0)
        self._kernels[name] = self._libraries[start].kernel(name, threads, shared_memory)
        return self._kernels[name]

    def upload(self, target: int, array: Array, stream: int) -> None:
        call("cuMemcpyHtoDAsync_v2", target, array.ctypes.data, array.nbytes, stream)

    def download(self, array: Array, source: int, stream: int) -> None:
        call("cuMemcpyDtoHAsync_v2", array.ctypes.data, source, array.nbytes, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        call("cuMemcpyDtoDAsync_v2", target, source, size, stream)

    def pinned(self, size: int) -> Array:
        address = driver.create("cuMemHostAlloc", size, 0)
        memory = (ctypes.c_uint8 * size).from_address(address)
        driver.release_with(memory, self._ordinal, "cuMemFreeHost", address)
        return np.frombuffer(memoryview(memory), np.uint8)

    def event(self) -> Event:
        return Event(self._ordinal)

    def synchronize(self, stream: int | None = None) -> None:
        if stream is None:
            call("cuCtxSynchronize")
        else:
            call("cuStreamSynchronize", stream)

    def torch_stream(self) -> int:
        stream: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(self._ordinal)
        return stream


def _as_launch(command: Command) -> Launch:
    if isinstance(command, Launch):
        return command
    places: tuple[Place, ...]
    if isinstance(command, Copy):
        name, places, constants = "copy", (command.target, command.source), [command.size]
    else:
        name, places, constants = "fill", (command.target,), [command.pattern, command.size]
    bounds = [command.size, *(place.offsets[0] for place in places)]
    width = next(width for width in copy_kernels.WIDTHS if all(bound % width == 0 for bound in bounds))
    grid = ceil_div(command.size, width * copy_kernels.THREADS), 1, 1
    return Launch(f"{name}{width}", grid, places, tuple(constants))


class _BoundGraph(Graph):
    """A graph that knows which of its kernels' arguments point into each buffer."""

    def __init__(self, ordinal: int, nodes: list[Node], timed: bool, launches: list[Launch], addresses: list[int]):
        super().__init__(ordinal, nodes, timed)
        self._addresses, self._names, self._uses = addresses, [each.kernel for each in launches], defaultdict(list)
        for node, launch in enumerate(launches):
            for position, place in enumerate(launch.buffers):
                self._uses[place.buffer].append((node, position, place.offsets[0]))

    def bind(self, addresses: list[int]) -> None:
        if addresses != self._addresses[: len(addresses)]:
            moved = [n for n, address in enumerate(addresses) if address != self._addresses[n]]
            self._addresses = [-1] * len(addresses)  # in case the change is interrupted
            self.change((node, at, addresses[n] + offset) for n in moved for node, at, offset in self._uses[n])
            self._addresses = addresses

    def timings(self) -> Timings:
        return list(zip(self._names, self.milliseconds(), strict=True))


class _LateGraph:
    """Launches that go one by one the first time, since a graph costs as much to make as several launches save."""

    def __init__(self, recorder: CudaRecorder, launches: list[Launch], addresses: list[int]):
        self._recorder, self._launches, self._addresses = recorder, launches, addresses
        self._graph: _BoundGraph | None = None
        self._is_new = True

    def bind(self, addresses: list[int]) -> None:
        self._addresses = [*addresses, *self._addresses[len(addresses) :]]
        if self._graph:
            self._graph.bind(addresses)

    def launch(self, stream: int) -> None:
        if self._is_new:
            self._is_new = False
            launch_each(self._recorder.nodes(self._launches, self._addresses), stream)
        elif self._launches:
            self._graph = self._graph or self._recorder.record(self._launches, self._addresses, timed=False)
            self._graph.launch(stream)

    def timings(self) -> Timings:
        raise NotImplementedError("it is not timed")
