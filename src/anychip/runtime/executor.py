"""One module, loaded on one device with its weights and its state."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from anychip.artifact import Artifact, plan_section
from anychip.artifact.manifest import Entry, Module
from anychip.artifact.reference import ReferenceCall
from anychip.core.dtypes import Array
from anychip.errors import ArtifactError, DeviceError, InputError, MismatchError
from anychip.runtime.device import Buffer, Device, DeviceLost, Executable, Timings
from anychip.runtime.replay.methods import MethodReplayer
from anychip.runtime.replay.planned import PlannedExecutable
from anychip.runtime.replay.runner import Runner, repeatedly
from anychip.runtime.state_store import StateStore
from anychip.runtime.stops import raise_stop
from anychip.runtime.weight_store import Weights
from anychip.support import forks
from anychip.support.progress import log

T = TypeVar("T")


def again_if_lost(start: Callable[[], T]) -> T:
    """Call `start` once more if the device was lost.

    IREE 3.14 can lose a Vulkan device in a race between its uploads.
    """
    try:
        return start()
    except DeviceLost:
        return start()


class Executor:
    """One entry's module, loaded on a device.

    `invoke`, `replay` and the use of `memory` and `state` belong inside `guard`.

    Entries that share state are given one `state`. Without it, the entry has a store of its own.
    """

    def __init__(
        self,
        artifact: Artifact,
        entry: Entry,
        device: Device,
        module: Module,
        parameters: Weights,
        threads: int | None,
        state: StateStore | None = None,
    ):
        self.threads = threads
        if module.toolchain != device.toolchain:
            raise ArtifactError(
                f"{artifact} was built with {module.toolchain}, and {device.toolchain} is installed. Where anychip's"
                f" compiler is installed, run `anychip compile {artifact.path or 'FILE'} -o FILE`; the original model"
                " is not needed."
            )
        self.entry, self.device, self.module = entry, device, module
        self.signature = signature = entry.signature
        self.dtypes = [
            spec.dtype for spec in (*signature.outputs, *(signature.inputs[n] for n in signature.mutated_inputs))
        ]
        self.guard = device.guard(module.target)
        self._code, self._weights = artifact.code(entry, module.target), parameters.bound(entry, module, device)
        self._read_plan = partial(plan_section.read, artifact, entry, module)
        self._adopting, self.inherited = threading.Lock(), False
        forks.watch(self)
        device.track(self)

        def start() -> None:
            with self.guard:
                self._start(state or StateStore([(entry, module)], device, parameters, threads))

        start() if state else again_if_lost(start)

    def _start(self, state: StateStore) -> None:
        self.state, self.memory = state, state.memory
        self.lock = state.lock if self.signature.state else threading.RLock()  # an executable is not safe to share
        self.executable: Executable[Buffer] = self.device.load(
            self.memory, self.entry, self.module, self._code, self._weights
        )
        self.runner, self._replayer, self._no_plan = None, None, ""
        if self.executable.records:
            if isinstance(plan := self._read_plan(), str):
                self._no_plan = plan
                log.debug("%s is not replayed: %s.", self.entry.name, plan)
            else:
                self.runner = Runner(plan, self.entry, self.module, self.executable.recorder(plan))
                if isinstance(self.executable, PlannedExecutable):
                    self.executable.start(self.runner)
                else:
                    self._replayer = MethodReplayer(self.runner, state, self.guard)
        self.replays = self._replayer is not None

    def forked(self) -> None:
        forks.leak(dict(vars(self)))
        self._adopting, self.inherited = threading.Lock(), True

    def adopt(self) -> None:
        """Make an `inherited` executor this process's own. Its weights stay shared with the parent."""
        if not self.device.survives_forks:
            raise DeviceError(
                f"This model was loaded on {self.device.name} before the process forked. Load models after the fork,"
                ' or start processes with "spawn".'
            )
        with self._adopting, self.guard:
            if self.inherited:
                self.state.adopt()
                self._start(self.state)
                self.inherited = False

    def reset(self, state: Sequence[Array] | None = None) -> None:
        """All of its store to the first values, but for this entry's own `state`."""
        with self.guard:
            self.state.write(self.state.first | dict(zip(self.signature.state, state or (), strict=False)))

    def invoke(
        self, views: Sequence[Buffer], shapes: object, wrap: Callable[[list[Buffer]], list[Any]] = list
    ) -> list[Any]:
        """The outputs and then the mutated inputs. `shapes` is equal for calls whose `views` have equal shapes.

        `wrap` gets them while a GPU is still working, so it must not touch their elements.
        """
        with self.lock:
            count, signature = len(self.dtypes), self.signature
            if self._replayer:
                self._replayer.make_room()
            operands = [*views, *self.state.take(signature)] if signature.state else views
            try:
                results, outputs = self.executable.call(operands, shapes, lambda found: wrap(found[:count]))
            except (RuntimeError, ValueError) as error:
                raise_stop(error, signature)
                raise
            end = count + len(signature.state)
            if signature.faults:
                flags: Any = results[end]
                self._raise_faults(flags if isinstance(flags, np.ndarray) else self.memory.download(flags, "i32"))
            if signature.state:
                self.state.put(signature, results[count:end])
            if self._replayer:
                self._replayer.count(shapes)
        return outputs

    def replay(self, inputs: Sequence[Any], shapes: object, given: Sequence[Any] | None = None) -> list[Any] | None:
        """As `MethodReplayer.replay`. After `None`, `invoke` has to make this call."""
        with self.lock:
            results = self._replayer.replay(inputs, shapes, given) if self._replayer else None
            if results and self.signature.faults:
                self._raise_faults(results.pop())
        return results

    def repeat(self, given: Sequence[Any]) -> tuple[list[Any], Any] | None:
        """As `MethodReplayer.repeat`."""
        with self.lock:
            repeated = self._replayer.repeat(given) if self._replayer else None
            if repeated and self.signature.faults:
                self._raise_faults(repeated[0].pop())
        return repeated

    def profile(self, inputs: Sequence[Array], shapes: object, seconds: float) -> list[Timings]:
        """As `Executable.profile`, from the first state."""
        if self._no_plan:
            raise DeviceError(f"{self.device.name} cannot profile a module without a launch plan: {self._no_plan}.")
        operands = [*inputs, *map(self.state.first.__getitem__, self.signature.state)]
        with self.lock, self.guard:
            if self._replayer is None:
                return self.executable.profile(operands, shapes, seconds)
            return repeatedly(partial(self._replayer.time_kernels, operands, shapes), seconds)

    def _raise_faults(self, found: Array) -> None:
        if any(flags := found.ravel().tolist()):
            self.state.keep(self.signature)
            raise InputError(f"{self.signature.faults[flags.index(max(flags))]}.")

    def trial(self, call: ReferenceCall) -> list[Array]:
        """The outputs, the mutated inputs and the state after a call of the reference. `reset` forgets it."""
        if not call.continues:
            self.reset(call.state)
        inputs = call.inputs
        with self.guard:
            names = self.signature.state
            before = self.state.read(names) if self.replays else []
            views = [self.memory.upload(x, spec.dtype) for x, spec in zip(inputs, self.signature.inputs, strict=True)]
            outputs = self.invoke(views, shapes := tuple(x.shape for x in inputs))
            arrays = list(map(self.memory.download, outputs, self.dtypes))
            if names:  # on a CPU a download is a view, perhaps of state that the next call changes
                arrays = [*(array.copy() for array in arrays), *self.state.read(names)]
            if self.replays:
                self.state.write(dict(zip(names, before, strict=True)))
                if (again := self.replay(inputs, shapes)) is None:
                    self.state.write(dict(zip(names, arrays[len(outputs) :], strict=True)))
                elif [x.tobytes() for x in (*again, *self.state.read(names))] != [x.tobytes() for x in arrays]:
                    raise MismatchError(
                        f"{self.module.target} gives other results on {self.device} when it is replayed."
                    )
            return arrays
