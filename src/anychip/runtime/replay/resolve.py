"""Resolve a launch plan for one set of shapes: exactly what that call does, and where its results then are.

A resolved call counts its buffers through the arguments, the variables, the *scratch* buffer, the *results* buffer and
the globals. The caller keeps the results buffer, in which each output has memory to itself. The runner keeps the
scratch buffer.
"""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct

from anychip.artifact.launch_plan import Command, Copy, Fill, Launch, LaunchPlan, Place
from anychip.artifact.manifest import Entry
from anychip.core.dtypes import NUMPY
from anychip.core.sizes import round_up

_ALIGNMENT = 256  # of what is placed in the scratch and the results buffer: that of an allocation of its own


class Output(Struct, frozen=True):
    """A tensor in the results buffer."""

    offset: int
    size: int
    shape: tuple[int, ...]
    dtype: str


class ResolvedCall(Struct, frozen=True):
    """A launch plan for one set of shapes. Its commands have values in place of numbers, and one offset to a place."""

    commands: list[Command]
    commit: list[Command]  # these follow if there was no fault, and write the new state over the old
    outputs: list[Output]  # the signature's, the mutated inputs' new values, and the faults
    scratch_size: int
    results_size: int


class Resolver:
    """The evaluator of a launch plan's sizes and offsets."""

    def __init__(self, plan: LaunchPlan, entry: Entry):
        signature = entry.signature
        specs = [*signature.outputs, *(signature.inputs[n] for n in signature.mutated_inputs)]
        dtypes = [spec.dtype for spec in specs[: len(specs) - signature.donated]]
        state = [entry.program.weights[name] for name in signature.state]
        self._plan, self._state_shapes = plan, [weight.shape for weight in state]
        self._dtypes = [*dtypes, *(weight.dtype for weight in state), *["i32"] * bool(signature.faults)]
        self._state_arguments = range(len(signature.inputs), len(signature.inputs) + len(state))
        arguments = dict(enumerate(self._state_arguments, len(dtypes)))  # by result
        self._outputs = [n for n in range(len(plan.results)) if n not in arguments]
        # State that a call only reads, or changes in place, stays as it is.
        self._rewritten = {
            n: argument
            for (n, argument), name in zip(arguments.items(), signature.state, strict=True)
            if plan.results[n].place.buffer != argument and name not in signature.read_only
        }
        # An allocation that holds state is not handed over, since each result that a caller kept would keep it too.
        holders = [{plan.results[n].place.buffer for n in results} for results in (self._outputs, self._rewritten)]
        self._handed_over = holders[0] - holders[1]

    def shapes(self, inputs: Sequence[Sequence[int]]) -> list[Sequence[int]]:
        """The shapes of the inputs and then of the state."""
        return [*inputs[: self._state_arguments.start], *self._state_shapes]

    def resolve(self, shapes: Sequence[Sequence[int]], numbers: Sequence[int]) -> ResolvedCall:
        plan, buffers = self._plan, _Buffers(self._plan, numbers, self._handed_over)
        commands = [found for command in plan.commands if (found := resolved(command, numbers, buffers.locate))]
        places = [buffers.locate(result.place) for result in plan.results]
        extents = [
            tuple(shapes[result.place.buffer] if result.shape is None else (numbers[n] for n in result.shape))
            for result in plan.results
        ]
        sizes = [math.prod(shape) * NUMPY[dtype].itemsize for shape, dtype in zip(extents, self._dtypes, strict=True)]

        def move(n: int, buffer: int) -> None:
            commands.append(Copy(places[n], target := buffers.reserve(buffer, sizes[n]), sizes[n]))
            places[n] = target

        end = 0  # of the last output that stays where it is
        for n in sorted(self._outputs, key=lambda n: places[n].offsets):
            if not sizes[n]:
                places[n] = Place(buffers.results, (0,))
            elif places[n].buffer != buffers.results or places[n].offsets[0] < end:
                move(n, buffers.results)
            else:
                end = places[n].offsets[0] + sizes[n]
        commit: list[Command] = []
        for n, argument in self._rewritten.items():
            if sizes[n]:
                # The commit may write to that state first, and a variable may name it.
                if places[n].buffer in self._state_arguments or plan.arguments <= places[n].buffer < buffers.scratch:
                    move(n, buffers.scratch)
                commit.append(Copy(places[n], Place(argument, (0,)), sizes[n]))
        outputs = [Output(places[n].offsets[0], sizes[n], extents[n], self._dtypes[n]) for n in self._outputs]
        return ResolvedCall(commands, commit, outputs, buffers.sizes[buffers.scratch], buffers.sizes[buffers.results])


class _Buffers:
    """Where each of a plan's buffers lies in those of a resolved call."""

    def __init__(self, plan: LaunchPlan, numbers: Sequence[int], handed_over: set[int]):
        self._numbers, given = numbers, plan.arguments + plan.variables
        self.scratch, self.results, first_global = range(given, given + 3)
        self.sizes = {self.scratch: 0, self.results: 0}
        self._starts = [(n, 0) for n in range(given)]
        for buffer, size in enumerate(plan.allocations, given):
            place = self.reserve(self.results if buffer in handed_over else self.scratch, numbers[size])
            self._starts.append((place.buffer, place.offsets[0]))
        self._starts += [(first_global + n, 0) for n in range(plan.globals)]

    def reserve(self, buffer: int, size: int) -> Place:
        start = round_up(self.sizes[buffer], _ALIGNMENT)
        self.sizes[buffer] = start + size
        return Place(buffer, (start,))

    def locate(self, place: Place) -> Place:
        buffer, offset = self._starts[place.buffer]
        for number in place.offsets:
            offset += self._numbers[number]
        return Place(buffer, (offset,))


def resolved(command: Command, numbers: Sequence[int], locate: Callable[[Place], Place]) -> Command | None:
    """The command with its values, or `None` if it does nothing at these sizes."""
    if isinstance(command, Launch):
        x, y, z = command.grid
        if not all(grid := (numbers[x], numbers[y], numbers[z])):
            return None
        constants = tuple([numbers[n] for n in command.constants])
        return Launch(command.kernel, grid, tuple(map(locate, command.buffers)), constants, command.early)
    if not (size := numbers[command.size]):
        return None
    if isinstance(command, Copy):
        return Copy(locate(command.source), locate(command.target), size)
    return Fill(locate(command.target), size, numbers[command.pattern])
