"""A module that IREE built, loaded on one of its devices."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from anychip.artifact.manifest import Entry, Module
from anychip.core.dtypes import Array
from anychip.runtime.device import Executable
from anychip.runtime.iree.api import HalBufferView, Reference
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.session import Session
from anychip.runtime.iree.workspace import Workspace
from anychip.weights.layouts import PLAIN

T = TypeVar("T")


class IreeExecutable(Executable[HalBufferView]):
    """A loaded IREE module, with its workspace."""

    def __init__(self, memory: IreeMemory, entry: Entry, module: Module, code: Array, weights: Mapping[str, Array]):
        self.memory, self.entry, self.code = memory, entry, code
        self.weights = weights if memory.mapped else _apart(weights)
        self.session = Session(memory.opened, code, self.weights, uploads=not memory.mapped)
        self.workspace = Workspace(memory, self.session) if module.workspace else None
        self._results = len(entry.signature.result_names) + bool(entry.signature.faults)
        memory.device.track(self)

    def launch(self, operands: Sequence[HalBufferView], shapes: object) -> list[HalBufferView]:
        return self.session.launch(self._with_workspace(operands, shapes), self._results)

    def wait(self) -> None:
        self.session.wait()

    def call(
        self, operands: Sequence[HalBufferView], shapes: object, meanwhile: Callable[[list[HalBufferView]], T]
    ) -> tuple[list[HalBufferView], T]:
        return self.session.call(self._with_workspace(operands, shapes), self._results, meanwhile)

    def _with_workspace(self, operands: Sequence[HalBufferView], shapes: object) -> Sequence[Reference]:
        return [*operands, self.workspace.for_call(operands, shapes)] if self.workspace else operands


def _apart(weights: Mapping[str, Array]) -> dict[str, Array]:
    """The weights, each in memory of its own.

    IREE 3.14 pins a weight for its upload, and crashes on CUDA if two of them have the same memory.
    """
    apart, seen = {}, set[int]()
    for key, weight in weights.items():
        apart[key] = PLAIN.pack(weight) if weight.ctypes.data in seen else weight
        seen.add(apart[key].ctypes.data)
    return apart
