"""The protocols that a backend implements so that its modules' calls are replayed.

Addresses and streams are integers.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from anychip.artifact.launch_plan import Command, LaunchPlan, Part
from anychip.core.dtypes import Array


class Graph(Protocol):
    """Commands that have been recorded, and are launched as one."""

    def bind(self, addresses: list[int]) -> None:
        """Give the first buffers these addresses from the next launch on. Few of them change from call to call."""

    def launch(self, stream: int) -> None: ...

    def timings(self) -> list[tuple[str, float]]:
        """Each kernel of a timed graph and its milliseconds, in the launch that has just ended."""


class Event(Protocol):
    """A point in a stream that the host can wait for."""

    def record(self, stream: int) -> None: ...

    def wait(self) -> None:
        """Block until the stream has passed the last `record`, if there was one."""


class Recorder(ABC):
    """One loaded module and its launch plan, on a device. It is used by one thread at a time, inside the guard."""

    stream: int  # the calling thread's own
    max_buffer_bytes = sys.maxsize
    limits_loops = False  # `numbers` refuses sizes at which the device would cut a loop short

    @abstractmethod
    def numbers(self, part: LaunchPlan | Part, arguments: Sequence[int]) -> list[int]:
        """The results of the `numbers_function` of the plan, or of one of its parts."""

    @abstractmethod
    def globals(self) -> list[int]:
        """The addresses that the plan's `globals_function` gives."""

    @abstractmethod
    def workspace_size(self, key: object, shapes: Sequence[Sequence[int]], buffers: Mapping[int, Any]) -> int:
        """The bytes of workspace that a call needs, given the shapes of its inputs and its state.

        `key` is as the `shapes` of an ordinary call. `buffers` has those operands that exist already, by position.
        """

    @abstractmethod
    def workspace(self, size: int, shrinks: bool) -> int:
        """The address of the module's workspace, which then has at least `size` bytes."""

    @abstractmethod
    def allocate(self, shape: list[int], dtype: str) -> Any:
        """A buffer of the module's `Memory`, which may hold anything."""

    @abstractmethod
    def address(self, buffer: Any) -> int: ...

    @abstractmethod
    def record(self, commands: Sequence[Command], addresses: list[int], timed: bool) -> Graph:
        """Record a graph.

        `commands` have values in place of numbers, and none is empty. `addresses` are their buffers'.
        """

    def prepare(self, commands: Sequence[Command], addresses: list[int]) -> Graph:
        """As `record`, for commands that may well be launched only once."""
        return self.record(commands, addresses, timed=False)

    @abstractmethod
    def upload(self, target: int, array: Array, stream: int) -> None:
        """Queue a copy of a dense array. Only a `pinned` one has to stay as it is until that is done."""

    @abstractmethod
    def download(self, array: Array, source: int, stream: int) -> None:
        """Queue a copy into a dense array."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Queue a copy within the device."""

    @abstractmethod
    def pinned(self, size: int) -> Array:
        """Bytes of the host's memory that the device copies from or to while the host goes on."""

    @abstractmethod
    def event(self) -> Event: ...

    @abstractmethod
    def synchronize(self, stream: int | None = None) -> None:
        """Wait for one stream, or for all."""

    def torch_stream(self) -> int:
        """PyTorch's current stream on this device. It is asked only if the device's `Memory` holds torch's tensors."""
        raise NotImplementedError
