"""The module's own tensors: their names, whether a checkpoint holds them, and their values."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from anychip.core.dtypes import short_name
from anychip.core.program import Source
from anychip.errors import CompileError, RefusalError
from anychip.frontend.module.copying import named_tensors
from anychip.frontend.state import lifting
from anychip.frontend.state.aliases import overlap
from anychip.frontend.subject import Subject


@dataclass(frozen=True)
class SourceTensor:
    """One of the module's tensors, with its value if it has one."""

    source: Source
    value: Tensor | None  # in the user's dtype; `None` on the meta device
    is_parameter: bool


def dtype_name(tensor: Tensor, what: str) -> str:
    name = short_name(tensor.dtype)
    if name is None:
        raise CompileError(f"{what} has the type {tensor.dtype}, which anychip does not support. Convert it first.")
    return name


def refuse_shared_memory(written: Iterable[SourceTensor], read: Iterable[SourceTensor]) -> None:
    """Refuse state that shares memory with another tensor.

    A compiled model has each tensor apart, so a view would not follow the tensor that is written to.
    """
    for one, other in itertools.product(written, read):
        if one.source.names[0] != other.source.names[0] and overlap(one.value, other.value):
            raise RefusalError(
                f"The model changes {one.source.names[0]}, which shares its memory with {other.source.names[0]}.\n"
                "Keep one tensor, and take the view in forward."
            )


class SourceLookup:
    """Looks up the tensor behind each of an exported program's lifted inputs."""

    def __init__(self, subject: Subject, exported: ExportedProgram):
        self._exported, self._aliases = exported, subject.aliases
        model = subject.model
        self._tensors = dict(named_tensors(model)) if isinstance(model, nn.Module) else dict(model.state_dict)
        self._attributes = lifting.attributes(model) if isinstance(model, nn.Module) else {}
        self._names = defaultdict(list)
        for name, tensor in self._tensors.items():
            self._names[id(tensor)].append(name)

    def __getitem__(self, spec: InputSpec) -> SourceTensor:
        target = str(spec.target)
        tensor = self._tensors.get(target)
        names = [target] if tensor is None else self._names[id(tensor)]
        if tensor is None:
            lifted = self._exported.constants.get(target)
            tensor = lifted if isinstance(lifted, Tensor) else self._exported.state_dict[target]
        names = list(dict.fromkeys([*names, *(alias for name in names for alias in self._aliases.get(name, ()))]))
        saved = spec.kind is InputKind.PARAMETER or (spec.kind is InputKind.BUFFER and bool(spec.persistent))
        # A constant on the meta device has no value for the file to keep, so `weights=` must bring it.
        constant, attribute = not (saved or tensor.is_meta), self._attributes.get(target, "")
        source = Source(tuple(names), dtype_name(tensor, target), tuple(tensor.shape), constant, attribute)
        return SourceTensor(source, None if tensor.is_meta else tensor.detach(), spec.kind is InputKind.PARAMETER)
