"""Run the parts of a split launch plan. The host decides between them, and each is a graph."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from anychip.artifact.launch_plan import LaunchPlan, Place, numbers_of, places_of
from anychip.runtime.device import Timings
from anychip.runtime.replay.pool import Pool
from anychip.runtime.replay.recorder import Graph, Recorder
from anychip.runtime.replay.resolve import resolved

_MAX_KEPT = 4096  # graphs, and lists of numbers. A loop that indexes by its counter has one of each for every turn.
_MAX_QUEUED = 256  # parts, so that a loop which reads nothing does not run far ahead of the device


class Decided(NamedTuple):
    """What the parts leave for the plan's own commands."""

    values: tuple[int, ...]
    variables: list[int]  # their addresses
    timings: Timings


class PartRunner:
    """The runner of one plan's parts. It is used as a `Runner` is."""

    def __init__(self, plan: LaunchPlan, recorder: Recorder):
        self._plan, self._recorder, self.pool = plan, recorder, Pool(recorder)
        self._variables = range(plan.arguments, plan.arguments + plan.variables)
        self._needed = {place.buffer for place in plan.places}
        # All that a part's commands depend on.
        places = [list(places_of(part.commands)) for part in plan.parts]
        self._buffers = [sorted({place.buffer for place in own}) for own in places]
        self._settings = [sorted({*numbers_of(x.commands, own)}) for x, own in zip(plan.parts, places, strict=True)]
        self._landing = recorder.pinned(8 * max(1, *(len(part.reads) for part in plan.parts))).view("<i8")
        self._numbers: dict[tuple[int, ...], list[int]] = {}
        self._graphs: dict[tuple[int, ...], Graph] = {}

    def run(self, shapes: Sequence[Sequence[int]], operands: list[int], stream: int, timed: bool) -> Decided:
        """Queue all the parts that this call takes. `shapes` and `operands` are those of its inputs and its state."""
        parts, recorder, values, timings = self._plan.parts, self._recorder, defaultdict[int, int](int), Timings()
        addresses, at = self._globals | dict(enumerate(operands)), 0
        self.pool.begin_call()
        for turn in itertools.count(1):
            part = parts[at]
            sizes = [shapes[n][axis] for n, axis in part.sizes]
            numbers = self._evaluate(at, [*sizes, *map(values.__getitem__, part.values)])
            busy = {addresses[n] for n in part.live} if part.allocations else set()
            for variable, size in zip(part.allocated, part.allocations, strict=True):
                addresses[variable] = self.pool.take(numbers[size], busy)
                busy.add(addresses[variable])
            if part.commands:
                (graph := self._graph(at, numbers, addresses, timed)).launch(stream)
            for n, read in enumerate(part.reads):
                self._landing[n] = 0
                source = addresses[read.source.buffer] + sum(numbers[k] for k in read.source.offsets)
                recorder.download(self._landing[n:].view("u1")[: read.size], source, stream)
            if part.reads or timed or turn % _MAX_QUEUED == 0:
                recorder.synchronize(stream)
                values.update(zip([read.value for read in part.reads], self._landing.tolist(), strict=False))
                timings += graph.timings() if timed and part.commands else []
            jump = next(each for each in part.jumps if each.condition is None or numbers[each.condition])
            values.update([(value, numbers[n]) for value, n in jump.values])
            addresses.update([(variable, addresses[buffer]) for variable, buffer in jump.buffers])
            if (at := jump.part) == len(parts):
                break
        variables = [addresses[n] if n in self._needed else 0 for n in self._variables]
        return Decided(tuple(map(values.__getitem__, self._plan.values)), variables, timings)

    def _evaluate(self, at: int, arguments: list[int]) -> list[int]:
        if (numbers := self._numbers.get(key := (at, *arguments))) is None:
            if len(self._numbers) == _MAX_KEPT:
                self._numbers.clear()
            numbers = self._numbers[key] = self._recorder.numbers(self._plan.parts[at], arguments)
        return numbers

    def _graph(self, at: int, numbers: list[int], addresses: dict[int, int], timed: bool) -> Graph:
        own = list(map(addresses.__getitem__, self._buffers[at]))
        key = at, timed, *map(numbers.__getitem__, self._settings[at]), *own
        if (graph := self._graphs.pop(key, None)) is None:
            positions = {buffer: n for n, buffer in enumerate(self._buffers[at])}

            def locate(place: Place) -> Place:
                return Place(positions[place.buffer], (sum(map(numbers.__getitem__, place.offsets)),))

            commands = [found for each in self._plan.parts[at].commands if (found := resolved(each, numbers, locate))]
            graph = self._recorder.record(commands, own, True) if timed else self._recorder.prepare(commands, own)
            if len(self._graphs) == _MAX_KEPT:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = graph
        return graph

    @functools.cached_property
    def _globals(self) -> dict[int, int]:
        return dict(enumerate(self._recorder.globals(), self._variables.stop + len(self._plan.allocations)))
