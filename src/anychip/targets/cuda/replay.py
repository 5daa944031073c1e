"""Make a repeated call on CUDA as one graph, on the caller's own thread.

IREE records a call's commands anew each time, and launches them one by one from another thread. For a small model that
is most of the time. So it makes only the first call of each shape, which also checks those shapes.
"""

import functools
import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from anychip.artifact.schedule import GLOBALS, KEY, NUMBERS, Schedule
from anychip.core.dtypes import NUMPY
from anychip.runtime.iree.api import VmFunction, new_view
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.session import Session
from anychip.runtime.iree.workspace import KEPT
from anychip.support import codec
from anychip.targets.cuda import driver as cuda
from anychip.targets.cuda import executables
from anychip.targets.cuda.blocks import Block
from anychip.targets.cuda.graphs import Graph, Kernel, Library, Node
from anychip.targets.cuda.recording import Recording, record
from anychip.targets.cuda.transfers import Transfer

_KEPT, _COUNTED = 256, 4096  # sets of shapes that have a graph, and that IREE's calls are counted for
_TO_REPLACE = 16  # calls that a shape needs once the room is full. A graph costs as much to build as several save.


class Replay:
    """One recording on the card. The addresses of a call's own buffers change from call to call."""

    def __init__(self, recording: Recording, graph: Graph, addresses: list[int]):
        self.graph, self._addresses = graph, addresses
        self._uses = defaultdict(list)
        for node, command in enumerate(recording.commands):
            for position, (buffer, offset) in enumerate(command.arguments):
                self._uses[buffer].append((node, position, offset))

    def aim(self, addresses: list[int]) -> None:
        if addresses != self._addresses:
            moved = [n for n, address in enumerate(addresses) if address != self._addresses[n]]
            self._addresses = [0] * len(addresses)  # in case the change is interrupted
            self.graph.change((node, at, addresses[n] + offset) for n in moved for node, at, offset in self._uses[n])
            self._addresses = addresses


class Replayer:
    """Not safe to share between threads."""

    def __init__(self, session: Session, memory: IreeMemory, code: Any, dtypes: Sequence[str]):
        """`dtypes` are the results'."""
        self._session, self._memory, self._code, self._dtypes = session, memory, code, dtypes
        self._ordinal = memory.device.ordinal
        self._recordings: OrderedDict[object, Recording] = OrderedDict()
        self._calls: Counter[object] = Counter()
        self._replays: dict[tuple[object, bool], Replay] = {}
        self._libraries: dict[bytes, Library] = {}
        self._kernels: dict[str, Kernel] = {}
        self._room = defaultdict[int, Block](functools.partial(Block, memory, shrinks=True))  # for inputs and results

    @staticmethod
    def suits(session: Session) -> bool:
        return session.program.lookup_function(NUMBERS) is not None

    def make_room(self) -> None:
        """For a call by IREE, which allocates its own inputs and results."""
        if sum(block.size for block in self._room.values()) > KEPT:
            self._room.clear()

    def has_seen(self, shapes: object) -> None:
        """IREE has made a call of these shapes."""
        if len(self._calls) >= _COUNTED:
            self._calls.clear()
        self._calls[shapes] += 1

    def recording(self, shapes: object, inputs: Sequence[Any]) -> Recording | None:
        """`None` if the call is IREE's to make."""
        if found := self._recordings.get(shapes):
            self._recordings.move_to_end(shapes)
            return found
        if self._calls[shapes] < (1 if len(self._recordings) < _KEPT else _TO_REPLACE):
            return None
        del self._calls[shapes]
        found = self.record([x.shape for x in inputs])
        if not found.has_plain_outputs:
            return None
        if len(self._recordings) == _KEPT:
            oldest, _ = self._recordings.popitem(last=False)
            for timed in (False, True):
                self._replays.pop((oldest, timed), None)
        self._recordings[shapes] = found
        return found

    def run(
        self, shapes: object, recording: Recording, transfer: Transfer, workspace: list[int], timed: bool = False
    ) -> tuple[list[Any], Graph]:
        try:
            given = [*transfer.send(map(self._room.__getitem__, itertools.count())), *workspace]
            addresses = [*given, *transfer.allocate(recording.allocations)]
            if (replay := self._replays.get((shapes, timed))) is None:
                replay = self._replays[shapes, timed] = self.build(recording, addresses, timed)
            replay.aim(addresses)
            replay.graph.launch(transfer.stream)
            results = transfer.receive(recording.outputs, self._dtypes, lambda spare: replay.aim([*given, *spare]))
            return results, replay.graph
        finally:
            cuda.call("cuStreamSynchronize", transfer.stream)

    def record(self, shapes: Sequence[Sequence[int]]) -> Recording:
        numbers = self._session.query(self._numbers, [shapes[n][axis] for n, axis in self._schedule.sizes])
        widths = [NUMPY[dtype].itemsize for dtype in self._dtypes]
        return record(self._schedule, [numbers.get_variant(n) for n in range(len(numbers))], widths)

    def build(self, recording: Recording, addresses: list[int], timed: bool = False) -> Replay:
        every = [*addresses, *self._globals]
        nodes = [
            Node(
                self._kernel(command.kernel),
                command.grid,
                [value if buffer is None else every[buffer] + value for buffer, value in command.arguments],
                command.waits,
            )
            for command in recording.commands
        ]
        return Replay(recording, Graph(self._ordinal, nodes, timed), addresses)

    def _kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            export = self._exports[name]
            if export.image not in self._libraries:
                self._libraries[export.image] = Library(self._ordinal, export.image)
            self._kernels[name] = self._libraries[export.image].kernel(name, export.threads, export.shared_memory)
        return self._kernels[name]

    @functools.cached_property
    def _exports(self) -> dict[str, executables.Export]:
        return executables.exports(np.asarray(self._code).tobytes())

    @functools.cached_property
    def _numbers(self) -> VmFunction:
        function = self._session.program.lookup_function(NUMBERS)
        assert function is not None
        return function

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return codec.decode(Schedule, self._numbers.reflection[KEY])

    @functools.cached_property
    def _globals(self) -> list[int]:
        if (function := self._session.program.lookup_function(GLOBALS)) is None:
            return []
        views = self._session.query(function)
        return [self._memory.view_address(views.get_as_object(n, new_view)) for n in range(len(views))]
