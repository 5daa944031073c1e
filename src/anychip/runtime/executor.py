"""One module, loaded on one device with its weights and its state."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from iree.runtime import version

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry, Module
from anychip.artifact.reference import Call
from anychip.core.dtypes import Array
from anychip.errors import ArtifactError, DeviceError, InputError, MismatchError
from anychip.runtime import exits, forks
from anychip.runtime.buffers import Buffers
from anychip.runtime.devices import Device
from anychip.runtime.guard import Lost, guard_for
from anychip.runtime.inlining import Chooser
from anychip.runtime.parameters import Weights
from anychip.runtime.recording import Recording
from anychip.runtime.replay import Replayer
from anychip.runtime.session import Session
from anychip.runtime.transfers import TorchTransfer, Transfer
from anychip.runtime.workspace import Workspace

_IREE = version.VERSION.partition("rc")[0]  # a release keeps the name of the candidate that it was


def stale(artifact: Artifact) -> list[Module]:
    """The modules, of every entry, that another release of IREE built."""
    return [module for entry in artifact.entries.values() for module in entry.modules if module.iree != _IREE]


class Executor:
    """`invoke`, `replay` and the use of `buffers` belong inside `guard`."""

    def __init__(
        self, artifact: Artifact, entry: Entry, device: Device, module: Module, parameters: Weights, threads: int | None
    ):
        remedy = (
            f"Where anychip's compiler is installed, run `anychip compile {artifact.path or 'FILE'} -o FILE`;"
            " the original model is not needed."
        )
        if module.iree != _IREE:
            raise ArtifactError(f"{artifact} was built with IREE {module.iree}, and {_IREE} is installed. {remedy}")
        self.entry, self.device, self.module = entry, device, module
        self.signature = signature = entry.signature
        weights = entry.program.weights
        self._first_state = [(parameters.get(entry, name), weights[name].dtype) for name in signature.state]
        self.dtypes = [
            spec.dtype for spec in (*signature.outputs, *(signature.inputs[n] for n in signature.mutated_inputs))
        ]
        self._results = len(signature.result_names) + bool(signature.faults)
        self.guard = guard_for(module.target, device)
        self._last: tuple[object, Recording, TorchTransfer, list[int]] | None = None
        self._lock = threading.Lock()  # a context is not safe to share
        self._code = artifact.code(entry, module.target)
        self._new_session = partial(Session, device, code=self._code, weights=parameters.index(entry, module, device))
        self._state: list[Any] = []
        self._threads, self.inherited = threads, False
        forks.watch(self)
        exits.empty_first(self, device.backend)
        try:
            self._start()
            self.reset()
        except Lost:  # IREE 3.14 can lose a Vulkan device in a race between its uploads
            self._start()
            self.reset()

    def _start(self) -> None:
        with self.guard:
            self.session = session = self._new_session(self._threads)
            self._chooser = Chooser(session, partial(self._new_session, 1)) if session.opened.has_workers else None
            self.buffers = Buffers(self.device, session.opened.hal)
            self.workspace = (
                Workspace(self.buffers, session.context, session.program) if self.module.workspace else None
            )
            dtypes = [*self.dtypes[: len(self.dtypes) - self.signature.donated], *["i32"] * bool(self.signature.faults)]
            self.replayer = Replayer(session, self.buffers, self._code, dtypes) if Replayer.suits(session) else None
            self.replays = self.replayer is not None

    def forked(self) -> None:
        forks.leak(dict(vars(self)))
        self._lock, self.inherited = threading.Lock(), True

    def adopt(self) -> None:
        """Make an `inherited` executor this process's own. Its weights stay shared with the parent."""
        if self.device.backend != "cpu":
            raise DeviceError(
                f"This model was loaded on {self.device.name} before the process forked. Load models after the fork,"
                ' or start processes with "spawn".'
            )
        with self._lock, self.guard:
            if self.inherited:
                dtypes = [dtype for _, dtype in self._first_state]
                state = list(map(self.buffers.download, self._state, dtypes))
                self._start()
                self._state, self.inherited = list(map(self.buffers.upload, state, dtypes)), False

    def reset(self, state: Sequence[Array] | None = None) -> None:
        """To `state`, or else to the first one."""
        values = [value for value, _ in self._first_state] if state is None else state
        with self._lock, self.guard:
            self._state = list(map(self.buffers.upload, values, [dtype for _, dtype in self._first_state]))

    def invoke(self, views: Sequence[Any], shapes: object, wrap: Callable[[list[Any]], list[Any]] = list) -> list[Any]:
        """The outputs and then the mutated inputs. `shapes` is equal for calls whose `views` have equal shapes.

        `wrap` gets them while a GPU is still working, so it must not touch their elements.
        """
        with self._lock:
            self._last = None  # the workspace may move
            if self.replayer:
                self.replayer.make_room()
            operands, count = [*views, *self._state], len(self.dtypes)
            if self.workspace:
                operands.append(self.workspace.for_call(operands, shapes))
            call = operands, self._results, lambda results: wrap(results[:count])
            results, outputs = self._chooser.call(shapes, *call) if self._chooser else self.session.call(*call)
            if self.signature.faults:
                self._raise_faults(self.buffers.download(results.pop(), "i32"))
            self._state = results[count:]
            if self.replayer:
                self.replayer.has_seen(shapes)
        return cast(list[Any], outputs)

    def replay(
        self, inputs: Sequence[Any], shapes: object, transfer: Transfer, times: list[tuple[str, float]] | None = None
    ) -> list[Any] | None:
        """As `invoke`, or `None` if that has to make this call. `times` gets each kernel's milliseconds."""
        with self._lock:
            if not self.replayer or not (recording := self.replayer.recording(shapes, inputs)):
                return None
            workspace, self._last = [], None
            if self.workspace:
                if (address := self.workspace.address_for(shapes)) is None:
                    return None
                workspace = [address]
            results, graph = self.replayer.run(shapes, recording, transfer, workspace, times is not None)
            if isinstance(transfer, TorchTransfer):
                self._last = shapes, recording, transfer, workspace
            if times is not None:
                times += zip((command.kernel for command in recording.commands), graph.milliseconds(), strict=True)
        if self.signature.faults:
            self._raise_faults(results.pop())
        return results

    def repeat(self, given: Sequence[Any]) -> tuple[list[Any], Any] | None:
        """The results and the inputs' shapes, if these unchecked tensors are just like those of the last replay."""
        with self._lock:
            if (last := self._last) is None or not last[2].serves(given):
                return None
            assert self.replayer is not None
            self._last = None  # if the call fails
            with self.guard:
                results, _ = self.replayer.run(*last)
            self._last = last
        if self.signature.faults:
            self._raise_faults(results.pop())
        return results, last[0]

    def _raise_faults(self, found: Array) -> None:
        if any(flags := found.ravel().tolist()):
            raise InputError(f"{self.signature.faults[flags.index(max(flags))]}.")

    def trial(self, call: Call) -> list[Array]:
        """The outputs, the mutated inputs and the state after a call of the reference. `reset` forgets it."""
        if not call.continues:
            self.reset(call.state)
        inputs = call.inputs
        with self.guard:
            views = [self.buffers.upload(x, spec.dtype) for x, spec in zip(inputs, self.signature.inputs, strict=True)]
            outputs = self.invoke(views, shapes := tuple(x.shape for x in inputs))
            arrays = list(map(self.buffers.download, outputs, self.dtypes))
            again = self.replay(inputs, shapes, Transfer(inputs)) or arrays
            if again is not arrays and [x.tobytes() for x in again] != [x.tobytes() for x in arrays]:
                raise MismatchError(f"{self.module.target} gives other results on {self.device} when a call repeats.")
            # On a CPU a download is a view, and the next call may change the state in place.
            state = map(self.buffers.download, self._state, [dtype for _, dtype in self._first_state])
            return [*arrays, *(value.copy() for value in state)]
