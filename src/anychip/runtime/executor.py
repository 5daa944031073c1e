"""One module, loaded on one device with its weights and its state."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry, Module
from anychip.artifact.reference import Call
from anychip.core.dtypes import Array
from anychip.errors import ArtifactError, DeviceError, InputError, MismatchError
from anychip.runtime.device import Buffer, Device, DeviceLost, Executable, Memory, Timings
from anychip.runtime.parameters import Weights
from anychip.support import forks


def stale(artifact: Artifact) -> list[Module]:
    """Moved to `anychip.targets.devices`."""
    from anychip.targets import devices

    return devices.stale(artifact)


class Executor:
    """`invoke`, `replay` and the use of `memory` belong inside `guard`."""

    def __init__(
        self, artifact: Artifact, entry: Entry, device: Device, module: Module, parameters: Weights, threads: int | None
    ):
        if module.toolchain != device.toolchain:
            raise ArtifactError(
                f"{artifact} was built with {module.toolchain}, and {device.toolchain} is installed. Where anychip's"
                f" compiler is installed, run `anychip compile {artifact.path or 'FILE'} -o FILE`; the original model"
                " is not needed."
            )
        self.entry, self.device, self.module = entry, device, module
        self.signature = signature = entry.signature
        weights = entry.program.weights
        self._first_state = [(parameters.get(entry, name), weights[name].dtype) for name in signature.state]
        self.dtypes = [
            spec.dtype for spec in (*signature.outputs, *(signature.inputs[n] for n in signature.mutated_inputs))
        ]
        self.guard = device.guard(module.target)
        self._lock = threading.Lock()  # an executable is not safe to share
        self._code, self._weights = artifact.code(entry, module.target), parameters.bound(entry, module, device)
        self._state: list[Buffer] = []
        self._threads, self.inherited = threads, False
        forks.watch(self)
        device.track(self)
        try:
            self._start()
            self.reset()
        except DeviceLost:  # IREE 3.14 can lose a Vulkan device in a race between its uploads
            self._start()
            self.reset()

    def _start(self) -> None:
        with self.guard:
            self.memory: Memory[Buffer] = self.device.open(self._threads)
            self.executable: Executable[Buffer] = self.device.load(
                self.memory, self.entry, self.module, self._code, self._weights
            )
            self.replays = self.executable.replays

    def forked(self) -> None:
        forks.leak(dict(vars(self)))
        self._lock, self.inherited = threading.Lock(), True

    def adopt(self) -> None:
        """Make an `inherited` executor this process's own. Its weights stay shared with the parent."""
        if not self.device.survives_forks:
            raise DeviceError(
                f"This model was loaded on {self.device.name} before the process forked. Load models after the fork,"
                ' or start processes with "spawn".'
            )
        with self._lock, self.guard:
            if self.inherited:
                dtypes = [dtype for _, dtype in self._first_state]
                state = list(map(self.memory.download, self._state, dtypes))
                self._start()
                self._state, self.inherited = list(map(self.memory.upload, state, dtypes)), False

    def reset(self, state: Sequence[Array] | None = None) -> None:
        """To `state`, or else to the first one."""
        values = [value for value, _ in self._first_state] if state is None else state
        with self._lock, self.guard:
            self._state = list(map(self.memory.upload, values, [dtype for _, dtype in self._first_state]))

    def invoke(
        self, views: Sequence[Buffer], shapes: object, wrap: Callable[[list[Buffer]], list[Any]] = list
    ) -> list[Any]:
        """The outputs and then the mutated inputs. `shapes` is equal for calls whose `views` have equal shapes.

        `wrap` gets them while a GPU is still working, so it must not touch their elements.
        """
        with self._lock:
            count = len(self.dtypes)
            results, outputs = self.executable.call([*views, *self._state], shapes, lambda found: wrap(found[:count]))
            if self.signature.faults:
                self._raise_faults(self.memory.download(results.pop(), "i32"))
            self._state = results[count:]
        return outputs

    def replay(self, inputs: Sequence[Any], shapes: object, given: Sequence[Any] | None = None) -> list[Any] | None:
        """As `Executable.replay`. After `None`, `invoke` has to make this call."""
        with self._lock:
            results = self.executable.replay(inputs, shapes, given)
        if results and self.signature.faults:
            self._raise_faults(results.pop())
        return results

    def repeat(self, given: Sequence[Any]) -> tuple[list[Any], Any] | None:
        """As `Executable.repeat`."""
        with self._lock:
            repeated = self.executable.repeat(given)
        if repeated and self.signature.faults:
            self._raise_faults(repeated[0].pop())
        return repeated

    def profile(self, inputs: Sequence[Array], shapes: object, seconds: float) -> list[Timings]:
        """As `Executable.profile`, from the first state."""
        with self._lock, self.guard:
            return self.executable.profile([*inputs, *(value for value, _ in self._first_state)], shapes, seconds)

    def _raise_faults(self, found: Array) -> None:
        if any(flags := found.ravel().tolist()):
            raise InputError(f"{self.signature.faults[flags.index(max(flags))]}.")

    def trial(self, call: Call) -> list[Array]:
        """The outputs, the mutated inputs and the state after a call of the reference. `reset` forgets it."""
        if not call.continues:
            self.reset(call.state)
        inputs = call.inputs
        with self.guard:
            views = [self.memory.upload(x, spec.dtype) for x, spec in zip(inputs, self.signature.inputs, strict=True)]
            outputs = self.invoke(views, shapes := tuple(x.shape for x in inputs))
            arrays = list(map(self.memory.download, outputs, self.dtypes))
            again = self.replay(inputs, shapes) or arrays
            if again is not arrays and [x.tobytes() for x in again] != [x.tobytes() for x in arrays]:
                raise MismatchError(f"{self.module.target} gives other results on {self.device} when a call repeats.")
            # On a CPU a download is a view, and the next call may change the state in place.
            state = map(self.memory.download, self._state, [dtype for _, dtype in self._first_state])
            return [*arrays, *(value.copy() for value in state)]
