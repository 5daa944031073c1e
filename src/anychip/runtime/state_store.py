"""The state store: the tensors that calls change, by name, on one device."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from anychip.artifact.manifest import Entry, Module
from anychip.core.dtypes import Array
from anychip.core.program import Signature
from anychip.errors import DeviceError
from anychip.runtime.device import Buffer, Device, Memory
from anychip.runtime.weight_store import Weights
from anychip.support import forks


class StateStore:
    """The state of some entries, and the `memory` that they all run in. Its use belongs inside the device's guard.

    A call holds `lock` from `take` until it has copied its results, which may share memory with the state.
    """

    def __init__(self, code: Sequence[tuple[Entry, Module]], device: Device, weights: Weights, threads: int | None):
        owners = {name: entry for entry, _ in code for name in entry.signature.state}
        self.first = {name: weights.get(entry, name) for name, entry in owners.items()}
        self._dtypes = {name: entry.program.weights[name].dtype for name, entry in owners.items()}
        self._open = partial(device.open_for, [module for _, module in code], threads)
        self.lock, self._inherited = threading.RLock(), False
        self.memory: Memory[Buffer] = self._open()
        self._buffers: dict[str, Buffer] = {}
        self._addresses: dict[str, int] = {}  # of those that a replay has used
        self._own: set[str] = set()  # those whose memory nothing else has, so that a call may write into it
        self._unsure: set[str] = set()  # those that a call has begun to write into, and has not finished
        forks.watch(self)
        device.track(self)
        self.write(self.first)

    def take(self, signature: Signature) -> list[Buffer]:
        """A call's state. `put` or `keep` must follow, unless the call fails."""
        if signature.in_place or self._unsure:
            self._begin(signature, signature.in_place)
        return list(map(self._buffers.__getitem__, signature.state))

    def addresses(self, signature: Signature, locate: Callable[[Buffer], int]) -> list[int]:
        """The state's addresses.

        In place of `take`, for a replay, which writes the new state over the old. `keep` must follow.
        """
        self._begin(signature, [name for name in signature.state if name not in signature.read_only])
        known = self._addresses
        return [known.get(name) or known.setdefault(name, locate(self._buffers[name])) for name in signature.state]

    def _begin(self, signature: Signature, written: Iterable[str]) -> None:
        self._require_sure(signature.state)
        for name in written:
            if name not in self._own:
                self._replace({name: self.memory.duplicate(self._buffers[name], self._dtypes[name])})
                self._own.add(name)
        self._unsure.update(signature.in_place)

    def _replace(self, buffers: Mapping[str, Buffer]) -> None:
        for name in buffers if self._addresses else ():
            self._addresses.pop(name, None)
        self._buffers |= buffers

    def put(self, signature: Signature, new: Sequence[Buffer]) -> None:
        """The state that a call has returned."""
        changed = dict(zip(signature.state, new, strict=True))
        for name in signature.read_only:
            del changed[name]
        # A new value may be a weight's buffer, or that of other state.
        if self._own and len(changed) > len(signature.in_place):
            self._own -= {*signature.state} - {*signature.in_place}
        self._replace(changed)
        if self._unsure:
            self.keep(signature)

    def keep(self, signature: Signature) -> None:
        """End a call that has left the state in its buffers.

        In place of `put`, for a call that has replaced no buffer: a replay, or one that has raised a fault.
        """
        self._unsure.difference_update(signature.in_place)

    def read(self, names: Sequence[str]) -> list[Array]:
        """Copies of the state with these names."""
        with self.lock:
            self._require_sure(names)
            return [self.memory.download(self._buffers[name], self._dtypes[name]).copy() for name in names]

    def write(self, values: Mapping[str, Array]) -> None:
        """Write all of the values, or none if the device fails."""
        with self.lock:
            self._replace({name: self.memory.upload(value, self._dtypes[name]) for name, value in values.items()})
            self._own |= values.keys()
            self._unsure -= values.keys()

    def forked(self) -> None:
        forks.leak(dict(vars(self)))
        self.lock, self._inherited = threading.RLock(), True

    def adopt(self) -> None:
        """In a forked child, open the device again, with a copy of the parent's state."""
        with self.lock:
            if self._inherited:
                values = {name: self.memory.download(each, self._dtypes[name]) for name, each in self._buffers.items()}
                self.memory = self._open()
                self._replace({name: self.memory.upload(each, self._dtypes[name]) for name, each in values.items()})
                self._own, self._inherited = set(values), False

    def _require_sure(self, names: Sequence[str]) -> None:
        if self._unsure and (lost := self._unsure.intersection(names)):
            raise DeviceError(
                f"A call failed or was interrupted while it wrote into {min(lost)}. Call reset() or load_state_dict()."
            )
