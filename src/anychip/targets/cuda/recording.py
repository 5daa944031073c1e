"""A `Schedule` with its numbers filled in: exactly what one call of some shapes does."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from anychip.artifact.schedule import COPY, FILL, Place, Schedule, Step
from anychip.core.sizes import ceil_div
from anychip.targets.cuda.executables import THREADS, WIDTHS


@dataclass(frozen=True)
class Command:
    kernel: str
    grid: tuple[int, ...]
    arguments: tuple[tuple[int | None, int], ...]  # a buffer and an offset in it, or `None` and a constant
    waits: bool = False


@dataclass(frozen=True)
class Output:
    allocation: int
    offset: int
    size: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Recording:
    allocations: tuple[int, ...]
    commands: tuple[Command, ...]
    outputs: tuple[Output, ...]

    @property
    def has_plain_outputs(self) -> bool:
        """Whether each has memory, and has it to itself."""
        pairs = ((a, b) for a, b in combinations(self.outputs, 2) if a.allocation == b.allocation)
        overlap = any(a.offset < b.offset + b.size and b.offset < a.offset + a.size for a, b in pairs)
        return not overlap and all(output.size for output in self.outputs)


def record(schedule: Schedule, numbers: Sequence[int], widths: Sequence[int]) -> Recording:
    """`widths` are the bytes of each result's elements."""
    outputs = []
    for result, size in zip(schedule.results, widths, strict=True):
        shape = tuple(numbers[n] for n in result.shape)
        for extent in shape:
            size *= extent
        buffer, offset = _locate(result.place, numbers)
        outputs.append(Output(buffer - schedule.arguments, offset, size, shape))
    commands = (_command(step, numbers) for step in schedule.steps if all(numbers[n] for n in step.grid))
    allocations = tuple(numbers[n] for n in schedule.allocations)
    return Recording(allocations, tuple(command for command in commands if all(command.grid)), tuple(outputs))


def _locate(place: Place, numbers: Sequence[int]) -> tuple[int, int]:
    return place.buffer, sum(numbers[n] for n in place.offsets)


def _command(step: Step, numbers: Sequence[int]) -> Command:
    places = [_locate(place, numbers) for place in step.places]
    constants = [(None, numbers[n]) for n in step.constants]
    if step.kernel not in (COPY, FILL):
        return Command(step.kernel, tuple(numbers[n] for n in step.grid), (*places, *constants), step.waits)
    length, *pattern = constants
    width = next(width for width in WIDTHS if all(value % width == 0 for _, value in (*places, length)))
    return Command(f"{step.kernel}{width}", (ceil_div(length[1], width * THREADS), 1, 1), (*pattern, *places, length))
