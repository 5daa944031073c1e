"""The one runner of launch plans. It keeps a recording for each set of shapes, and launches it."""

import functools
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from anychip.artifact.launch_plan import LaunchPlan, places_of
from anychip.artifact.manifest import Entry, Module
from anychip.runtime.buffer_growth import is_oversized, with_room
from anychip.runtime.device import Buffer, Timings
from anychip.runtime.replay.parts import Decided, PartRunner
from anychip.runtime.replay.recorder import Graph, Recorder
from anychip.runtime.replay.resolve import ResolvedCall, Resolver

MAX_RECORDINGS = 256

# What one of a recording's graphs does. The host decides between a call and its commit, on whether there was a fault.
# A head and a tail are a call in two pieces, of which only the second reads a late input.
Phase = Literal["call", "timed call", "commit", "head", "tail"]


def repeatedly(timed_call: Callable[[], Timings], seconds: float) -> list[Timings]:
    """The kernels' times in at least three calls, which take about `seconds`."""
    calls, end = list[Timings](), time.monotonic() + seconds
    while len(calls) < 3 or time.monotonic() < end:
        calls.append(timed_call())
    return calls


class Block:
    """Device memory for graphs to use again. It grows as needed, and if it `shrinks`, follows a far smaller need."""

    def __init__(self, recorder: Recorder, shrinks: bool):
        self._recorder, self._shrinks = recorder, shrinks
        self._buffer, self.size, self._address = None, 0, 0

    def address(self, size: int = 0) -> int:
        if size > self.size or not self.size or (self._shrinks and is_oversized(self.size, size)):
            self.release()
            room = max(size, min(with_room(size), self._recorder.max_buffer_bytes))
            self._buffer = self._recorder.allocate([room], "u8")
            self.size, self._address = room, self._recorder.address(self._buffer)
        return self._address

    def release(self) -> None:
        self._recorder.synchronize()  # a graph may be using it
        self._buffer, self.size = None, 0


class Recording(Struct):
    """The call of one set of shapes. Each phase's graph is recorded when it is first launched."""

    call: ResolvedCall
    workspace_size: int
    graphs: dict[Phase, Graph] = field(default_factory=dict)
    head: int = 0  # how many of the commands are in it

    def split_at(self, late_input: int) -> None:
        """End the head before the first command that uses this input."""
        commands = self.call.commands
        uses = (n for n, each in enumerate(commands) if any(x.buffer == late_input for x in places_of([each])))
        self.head = next(uses, len(commands))


class Runner:
    """The cache of a module's recordings, by shapes.

    Not safe to share between threads. Its use belongs inside the device's guard.
    """

    def __init__(self, plan: LaunchPlan, entry: Entry, module: Module, recorder: Recorder):
        self.entry, self.recorder, self.resolver = entry, recorder, Resolver(plan, entry)
        self._plan, self._takes_workspace = plan, module.workspace
        self.parts = PartRunner(plan, recorder) if plan.parts else None
        self._shrinks = entry.kind != "step"  # steps of very different sizes take turns
        self._splits = bool(entry.signature.faults)
        self._recordings: OrderedDict[object, Recording] = OrderedDict()
        self.scratch = self.block()

    def block(self) -> Block:
        return Block(self.recorder, self._shrinks)

    @property
    def is_full(self) -> bool:
        return len(self._recordings) == MAX_RECORDINGS

    def find(self, key: object) -> Recording | None:
        if found := self._recordings.get(key):
            self._recordings.move_to_end(key)
        return found

    def add(
        self, key: object, inputs: Sequence[Sequence[int]], buffers: Mapping[int, Buffer], values: Sequence[int] = ()
    ) -> Recording:
        """The recording for inputs of these shapes. If the runner is full, the least recently used one goes.

        `buffers` has the inputs that outlive the call, by position. `values` are what the plan's parts have decided.
        """
        shapes = self.resolver.shapes(inputs)
        sizes = [shapes[n][axis] for n, axis in self._plan.sizes]
        call = self.resolver.resolve(shapes, self.recorder.numbers(self._plan, [*sizes, *values]))
        recording = Recording(call, self.recorder.workspace_size(key, shapes, buffers) if self._takes_workspace else 0)
        if self.is_full:
            self._recordings.popitem(last=False)
        self._recordings[key] = recording
        return recording

    def decide(
        self, inputs: Sequence[Sequence[int]], operands: list[int], stream: int, timed: bool = False
    ) -> tuple[Recording, list[int], Timings]:
        """Run the plan's parts, if it has any, for inputs of these shapes.

        Gives the recording that ends the call, the addresses of the operands and the variables, and the parts' times.
        """
        values, variables, timings = Decided((), [], [])
        if self.parts:
            values, variables, timings = self.parts.run(self.resolver.shapes(inputs), operands, stream, timed)
        key = tuple(map(tuple, inputs)), values
        return self.find(key) or self.add(key, inputs, {}, values), [*operands, *variables], timings

    def clear(self) -> None:
        self._recordings.clear()

    def addresses(self, recording: Recording, operands: list[int], results: int) -> list[int]:
        """The addresses of a call's own buffers, given those of its inputs and its state, and of its results buffer."""
        scratch = self.scratch.address(size) if (size := recording.call.scratch_size) else 0
        if self._takes_workspace:
            return [*operands, self.recorder.workspace(recording.workspace_size, self._shrinks), scratch, results]
        return [*operands, scratch, results]

    def launch(self, recording: Recording, addresses: list[int], stream: int, phase: Phase = "call") -> Graph:
        """Queue one phase. A call that can have no fault also commits its state."""
        if (graph := recording.graphs.get(phase)) is None:
            call = recording.call
            commands = call.commit if phase == "commit" else call.commands + ([] if self._splits else call.commit)
            commands = {"head": commands[: recording.head], "tail": commands[recording.head :]}.get(phase, commands)
            if self.parts and phase == "call":  # whose sizes may depend on values
                graph = self.recorder.prepare(commands, [*addresses, *self._globals])
            else:
                graph = self.recorder.record(commands, [*addresses, *self._globals], timed=phase == "timed call")
            recording.graphs[phase] = graph
        graph.bind(addresses)
        graph.launch(stream)
        return graph

    @functools.cached_property
    def _globals(self) -> list[int]:
        return self.recorder.globals()
