"""The schema of a launch plan: all that one call of a module does on its device, so that a runtime can replay it.

Every size, offset, grid and constant is a *number*: a position among the results of the module's `numbers_function`,
which computes them from the arguments' sizes with the same arithmetic as the module's own call.

A call in which the host decides is split. Its `parts` come first, and the plan's own commands end it. Parts pass things
on in variables: a *value* has 64 bits, and a buffer variable names a whole buffer.

Each field has a wire name, which is fixed whatever it is called here. A field may be added, with a default. A new kind
of command, such as a collective, needs a new `PLAN_VERSION`.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct, field

PLAN_VERSION = 1
# Two of the reasons for a module to have no plan.
NO_RECORDER, PLAIN_PATH = "its backend does not record calls", "it was built on the plain path"

Count = Annotated[int, Meta(ge=0, lt=1 << 48)]
Number = Count


class Place(Struct, frozen=True):
    """An address. Buffers are counted through the arguments, the variables, the plan's allocations and the globals."""

    buffer: Count = field(name="buffer")
    offsets: tuple[Number, ...] = field(name="offsets", default=())  # in bytes, to be added up


class Launch(Struct, frozen=True, tag_field="op", tag="launch"):
    """A kernel's launch. It is left out if its grid is empty."""

    kernel: str = field(name="kernel")
    grid: tuple[Number, Number, Number] = field(name="grid")
    buffers: tuple[Place, ...] = field(name="buffers")
    constants: tuple[Number, ...] = field(name="constants")  # of 32 bits, which the kernel takes after its buffers
    # It may start before the previous kernel ends, since it waits for that itself.
    early: bool = field(name="early", default=False)


class Copy(Struct, frozen=True, tag_field="op", tag="copy"):
    """A copy of bytes within the device."""

    source: Place = field(name="source")
    target: Place = field(name="target")
    size: Number = field(name="size")


class Fill(Struct, frozen=True, tag_field="op", tag="fill"):
    """A fill of device memory with a repeated pattern."""

    target: Place = field(name="target")
    size: Number = field(name="size")
    pattern: Number = field(name="pattern")  # four bytes, which repeat


Command = Launch | Copy | Fill


class Result(Struct, frozen=True):
    """The place and the shape of one of a call's results."""

    place: Place = field(name="place")
    shape: tuple[Number, ...] | None = field(name="shape")  # `None` for an argument that is returned as it is


class Read(Struct, frozen=True):
    """Bytes that the host reads into a value, once a part's commands have ended."""

    source: Place = field(name="source")
    size: Annotated[int, Meta(ge=1, le=8)] = field(name="size")
    value: Count = field(name="value")


class Jump(Struct, frozen=True):
    """A way out of a part. It sets its variables all at once."""

    condition: Number | None = field(name="condition")  # it is taken unless this is 0
    part: Count = field(name="part")  # one past the last is the plan's own commands
    values: tuple[tuple[Count, Number], ...] = field(name="values")
    buffers: tuple[tuple[Count, Count], ...] = field(name="buffers")  # a variable, and the buffer that it then names


class Part(Struct, frozen=True):
    """A straight line of commands, up to a decision. Its numbers are its own, and their function makes assertions."""

    sizes: tuple[tuple[Count, Count], ...] = field(name="sizes")
    values: tuple[Count, ...] = field(name="values")
    numbers_function: str = field(name="numbers_function")
    numbers: Count = field(name="numbers")
    live: tuple[Count, ...] = field(name="live")  # the buffer variables that it or a later part needs from earlier ones
    allocations: tuple[Number, ...] = field(name="allocations")
    allocated: tuple[Count, ...] = field(name="allocated")  # their variables
    commands: tuple[Command, ...] = field(name="commands")
    reads: tuple[Read, ...] = field(name="reads")
    jumps: tuple[Jump, ...] = field(name="jumps")  # the first that can be taken is, and the last has no condition

    @property
    def places(self) -> list[Place]:
        passed = (Place(buffer) for jump in self.jumps for _, buffer in jump.buffers)
        return [*places_of(self.commands), *(read.source for read in self.reads), *passed]

    @property
    def used_numbers(self) -> set[Number]:
        found = {*self.allocations, *numbers_of(self.commands, self.places)}
        found.update(jump.condition for jump in self.jumps if jump.condition is not None)
        return found.union(number for jump in self.jumps for _, number in jump.values)


class Kernel(Struct, frozen=True):
    """A kernel that a plan launches.

    A kernel's image is a range of the module's code, so the file holds it once. Several kernels may share one.
    """

    image_offset: Count = field(name="image_offset")
    image_size: Count = field(name="image_size")
    threads: tuple[Count, Count, Count] = field(name="threads")
    shared_memory: Count = field(name="shared_memory")  # bytes
    entry_point: str = field(name="entry_point", default="")  # in a shader, whose image states the two fields above
    subgroup_size: Count = field(name="subgroup_size", default=0)  # if a shader needs a certain one


class Weight(Struct, frozen=True, tag_field="from", tag="weight"):
    """A buffer with the weight that the module binds to `key`."""

    key: str = field(name="key")


class Constant(Struct, frozen=True, tag_field="from", tag="constant"):
    """A buffer with the bytes that a function of the host's code gives."""

    function: str = field(name="function")


class Allocation(Struct, frozen=True, tag_field="from", tag="allocation"):
    """A buffer that commands write."""

    size: Number = field(name="size")


class Initializer(Struct, frozen=True):
    """All that is done as a module is loaded. Its places count its own buffers, and its numbers are its own too."""

    numbers_function: str = field(name="numbers_function")
    numbers: Count = field(name="numbers")
    buffers: tuple[Weight | Constant | Allocation, ...] = field(name="buffers")
    commands: tuple[Command, ...] = field(name="commands")
    globals: tuple[Place, ...] = field(name="globals")

    @property
    def places(self) -> list[Place]:
        return [*self.globals, *places_of(self.commands)]

    @property
    def used_numbers(self) -> set[Number]:
        sizes = (buffer.size for buffer in self.buffers if isinstance(buffer, Allocation))
        return {*sizes, *numbers_of(self.commands, self.places)}


class Standalone(Struct, frozen=True):
    """What a runtime needs to run a plan without starting the module's own code.

    `host_code` is an IREE module that uses no device. It has the functions that the plan names, but for its
    `globals_function`, and they also make the module's assertions.
    """

    host_code: bytes = field(name="host_code")
    initializer: Initializer = field(name="initializer")
    workspace_size: Number = field(name="workspace_size")


class LaunchPlan(Struct, frozen=True):
    """The allocations, commands and results of one call of a module."""

    arguments: Count = field(name="arguments")  # the inputs, the state, and then the workspace if the module takes one
    sizes: tuple[tuple[Count, Count], ...] = field(name="sizes")  # what `numbers_function` takes: arguments' axes
    numbers_function: str = field(name="numbers_function")
    numbers: Count = field(name="numbers")
    globals_function: str = field(name="globals_function")  # it gives the buffer of each weight and constant
    globals: Count = field(name="globals")
    allocations: tuple[Number, ...] = field(name="allocations")  # their bytes
    commands: tuple[Command, ...] = field(name="commands")
    results: tuple[Result, ...] = field(name="results")  # as in the `Signature`, less the donated inputs' new values
    kernels: dict[str, Kernel] = field(name="kernels", default_factory=dict)
    code_checksum: str = field(name="code_checksum", default="")  # of the module that it belongs to
    standalone: Standalone | None = field(name="standalone", default=None)
    parts: tuple[Part, ...] = field(name="parts", default=())
    variables: Count = field(name="variables", default=0)  # for buffers
    values: tuple[Count, ...] = field(name="values", default=())  # what `numbers_function` takes after the sizes

    @property
    def all_commands(self) -> list[Command]:
        parts: list[Part | LaunchPlan] = [*self.parts, self]
        return [command for part in parts for command in part.commands]

    @property
    def places(self) -> list[Place]:
        return [*(result.place for result in self.results), *places_of(self.commands)]

    @property
    def used_numbers(self) -> set[Number]:
        found = {*self.allocations, *numbers_of(self.commands, self.places)}
        for result in self.results:
            found.update(result.shape or ())
        return found | ({self.standalone.workspace_size} if self.standalone else set())


def places_of(commands: Sequence[Command]) -> Iterator[Place]:
    for command in commands:
        if isinstance(command, Launch):
            yield from command.buffers
        else:
            yield from (command.source, command.target) if isinstance(command, Copy) else (command.target,)


def numbers_of(commands: Sequence[Command], places: Sequence[Place]) -> Iterator[Number]:
    yield from (number for place in places for number in place.offsets)
    for command in commands:
        if isinstance(command, Launch):
            yield from (*command.grid, *command.constants)
        else:
            yield from (command.size, command.pattern) if isinstance(command, Fill) else (command.size,)
