"""The device half of a backend: a `Device`, its `Memory`, and the `Executable` that a module's code becomes there."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from anychip.artifact.launch_plan import LaunchPlan
from anychip.artifact.manifest import Entry, Module
from anychip.core.dtypes import NUMPY, Array
from anychip.core.target import Target
from anychip.errors import AnychipError, DeviceError
from anychip.runtime.replay.recorder import Recorder


class Buffer(Protocol):
    """A tensor in a device's memory."""

    @property
    def shape(self) -> Sequence[int]: ...


B = TypeVar("B", bound=Buffer)
T = TypeVar("T")
Timings = list[tuple[str, float]]  # each kernel of one call, in the program's order, and its milliseconds


class DeviceLost(DeviceError):
    """The driver has lost the device, which must be opened anew."""


@dataclass(frozen=True)
class Limits:
    """The most that a device does in a second."""

    bandwidth: float  # bytes that a copy reads and writes
    rates: Mapping[str, float]  # operations, by the type that is multiplied


class Guard:
    """The context for all work on a device, on any thread. It turns the driver's exceptions into `DeviceError`.

    It is a class, since `contextmanager` would add a microsecond to every call.
    """

    def __init__(self, device: "Device", target: str):
        self._where = f"{target} failed on {device}"

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, AnychipError):
            raise DeviceError(f"{self._where}: {type(error).__name__}: {str(error).strip().rstrip('.')}.") from error


class Memory(ABC, Generic[B]):
    """The memory of an opened device. A buffer serves every `Executable` that was loaded with this memory."""

    mapped = False  # a download is the buffer itself, and `share` copies nothing

    @abstractmethod
    def upload(self, array: Array, dtype: str) -> B:
        """A copy of a dense array. `dtype` is its short name, such as "f32"."""

    @abstractmethod
    def download(self, buffer: B, dtype: str) -> Array:
        """A dense, writable array. It is a copy unless this memory is `mapped`."""

    def share(self, array: Array, dtype: str) -> B:
        """A buffer over a dense, aligned array, which the caller keeps alive."""
        return self.upload(array, dtype)

    def lasting(self, shape: list[int], dtype: str, zeros: bool) -> B:
        """A buffer that outlives many calls, such as a KV cache. Without `zeros` it may hold anything."""
        return self.upload(np.zeros(shape, NUMPY[dtype]), dtype)

    def duplicate(self, buffer: B, dtype: str) -> B:
        return self.upload(self.download(buffer, dtype), dtype)

    def trim(self) -> None:
        """Free the buffers that are kept for reuse."""

    def shares_buffers_with(self, other: "Memory[Any]") -> bool:
        return other is self

    def holds(self, tensor: Any) -> bool:
        """Whether another library's tensor is in this memory. If it can be, the next three methods are needed."""
        return False

    def borrow(self, capsule: object) -> B:
        """A buffer over the dense, aligned tensor in a DLPack capsule."""
        raise NotImplementedError

    def lend(self, buffer: B, dtype: str) -> object:
        """A DLPack capsule over the buffer."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for the work of every library on this device."""
        raise NotImplementedError


class ArrayMemory(Memory[Array]):
    """NumPy arrays as buffers, for a runtime that takes and gives those."""

    def upload(self, array: Array, dtype: str) -> Array:
        return np.array(array, NUMPY[dtype], order="C")

    def download(self, buffer: Array, dtype: str) -> Array:
        return np.array(buffer, NUMPY[dtype], order="C")


class Executable(ABC, Generic[B]):
    """One module's code, loaded on a device with its weights. It is used by one thread at a time, inside the guard.

    A call's operands are the entry's inputs and then its state. Its results are the outputs, the mutated inputs, the
    new state, and, if the signature lists faults, an i32 tensor with a flag for each, which may be a NumPy array. Any
    more are ignored. `shapes` is a key that is equal for calls whose operands have equal shapes.
    """

    records = False  # whether it has a `recorder`

    @abstractmethod
    def launch(self, operands: Sequence[B], shapes: object) -> list[B]:
        """Start a call. The results have their values after `wait`, which comes before the next launch."""

    def wait(self) -> None:
        """Block until the last launch has ended."""

    def call(self, operands: Sequence[B], shapes: object, meanwhile: Callable[[list[B]], T]) -> tuple[list[B], T]:
        """A whole call's results, and what `meanwhile` made of them while the device was still working."""
        results = self.launch(operands, shapes)
        try:
            return results, meanwhile(results)
        finally:
            self.wait()

    def recorder(self, plan: LaunchPlan) -> Recorder:
        """The `Recorder` that replays this module's launch plan."""
        raise NotImplementedError

    def profile(self, operands: Sequence[Array], shapes: object, seconds: float) -> list[Timings]:
        """The kernels' times in several calls, which take about `seconds`. A call of these shapes has been made."""
        raise DeviceError("This device's backend cannot time its kernels. Pass another --device.")


@dataclass(frozen=True)
class Device(ABC):
    """One device of this machine, as its backend discovered it. It is plain data, and may be pickled."""

    backend: str
    ordinal: int
    description: str  # with the driver's version: a check on one description stands for the others like it
    features: frozenset[str] = frozenset()  # what a module's `requires` is tested against
    emulated: bool = False  # the host's processor stands in for it
    toolchain: str = field(default="", kw_only=True)  # its backend's, which the registry fills in

    survives_forks: ClassVar[bool] = False  # a forked child may read the parent's buffers, and open it again
    max_batched_tokens: ClassVar[int] = 512  # the default for one generation step
    splits_keys: ClassVar[bool] = True  # its attention shares a lone token's keys among its processors
    max_cache_bytes: ClassVar[int] = sys.maxsize  # of one layer's KV cache, as far as its kernels can index

    def open(self, threads: int | None) -> Memory[Any]:
        """Open the device, and give its memory. `threads` is the user's limit on the host's threads."""
        return ArrayMemory()

    def open_for(self, modules: Sequence[Module], threads: int | None) -> Memory[Any]:
        """As `open`, for modules that share state. A backend with two runtimes chooses here."""
        return self.open(threads)

    def limits(self, threads: int | None) -> Limits | None:
        """Measure them for a profile, if the backend can. The device is open."""
        return None

    @abstractmethod
    def load(
        self, memory: Memory[Any], entry: Entry, module: Module, code: Array, weights: Mapping[str, Array]
    ) -> Executable[Any]:
        """Load a module.

        `code` is the module's bytes. `weights` has a read-only array for the key of each of its bindings.
        """

    def guard(self, target: str) -> Guard:
        return Guard(self, target)

    def track(self, holder: object) -> None:  # noqa: B027
        """Note an object that keeps this device's buffers, for a driver that must be closed before the process ends."""

    def free_bytes(self) -> int:
        """The free memory that is this device's alone, or 0 if it has none or does not tell."""
        return 0

    def max_buffer_bytes(self) -> int:
        return sys.maxsize

    @property
    def name(self) -> str:
        """The name that users write, such as "cuda:0"."""
        return f"{self.backend}:{self.ordinal}"

    def __str__(self) -> str:
        return f"{self.name} ({self.description})"

    def check_size(self, size: int, what: str) -> None:
        if size > (limit := self.max_buffer_bytes()):
            raise DeviceError(
                f"{what} would take {size:,} bytes, and a buffer on {self} holds at most {limit:,}."
                " Use smaller inputs, a narrower dtype, or another device."
            )

    def runs(self, code: Module | Target) -> bool:
        return code.backend == self.backend and self.features.issuperset(code.requires)

    def best_module(self, entry: Entry) -> Module | None:
        return max(filter(self.runs, entry.modules), key=lambda module: module.rank, default=None)
