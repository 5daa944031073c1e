"""The launches that one call makes, so that a runtime can make them itself.

A module that has a schedule holds it as JSON, in the reflection data of `NUMBERS`. That function computes every size,
offset and constant from the inputs' sizes, and the schedule refers to each by its position among the results.
"""

from dataclasses import dataclass

NUMBERS, GLOBALS = "schedule$numbers", "schedule$globals"  # the second returns a view of each weight's first byte
KEY = "anychip.schedule"
COPY, FILL = "copy", "fill"


@dataclass(frozen=True)
class Place:
    """Buffers are counted through the call's arguments, then its allocations, and then the module's globals."""

    buffer: int
    offsets: tuple[int, ...]  # in bytes, to be added up


@dataclass(frozen=True)
class Step:
    """A `COPY` has a source, a target and a length. A `FILL` has a target, a length and four bytes that repeat."""

    kernel: str
    places: tuple[Place, ...]
    constants: tuple[int, ...]
    grid: tuple[int, ...] = ()
    waits: bool = False  # as in `Ptx`


@dataclass(frozen=True)
class Result:
    place: Place
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    arguments: int
    sizes: tuple[tuple[int, ...], ...]  # what `NUMBERS` takes: each is an argument and one of its axes
    allocations: tuple[int, ...]  # their bytes
    steps: tuple[Step, ...]
    results: tuple[Result, ...]
