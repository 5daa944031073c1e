"""The module's own tensors: their names, whether a checkpoint holds them, and their values."""

from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from anychip.dtypes import short_name
from anychip.errors import CompileError
from anychip.frontend.isolation import named_tensors
from anychip.frontend.subject import Subject
from anychip.program import Source


@dataclass(frozen=True)
class Held:
    source: Source
    value: Tensor | None  # in the user's dtype; `None` on the meta device


def dtype_name(tensor: Tensor, what: str) -> str:
    name = short_name(tensor.dtype)
    if name is None:
        raise CompileError(f"{what} has the type {tensor.dtype}, which anychip does not support. Convert it first.")
    return name


class Holdings:
    """Looks up the tensor behind each of an exported program's lifted inputs."""

    def __init__(self, subject: Subject, exported: ExportedProgram):
        self._exported, self._aliases = exported, subject.aliases
        model = subject.model
        self._tensors = dict(named_tensors(model)) if isinstance(model, nn.Module) else dict(model.state_dict)
        self._names = defaultdict(list)
        for name, tensor in self._tensors.items():
            self._names[id(tensor)].append(name)

    def __getitem__(self, spec: InputSpec) -> Held:
        target = str(spec.target)
        tensor = self._tensors.get(target)
        names = [target] if tensor is None else self._names[id(tensor)]
        if tensor is None:
            constant = self._exported.constants.get(target)
            tensor = constant if isinstance(constant, Tensor) else self._exported.state_dict[target]
        names = list(dict.fromkeys([*names, *(alias for name in names for alias in self._aliases.get(name, ()))]))
        saved = spec.kind is InputKind.PARAMETER or (spec.kind is InputKind.BUFFER and bool(spec.persistent))
        # A constant on the meta device has no value for the file to keep, so `weights=` must bring it.
        source = Source(tuple(names), dtype_name(tensor, target), tuple(tensor.shape), not (saved or tensor.is_meta))
        return Held(source, None if tensor.is_meta else tensor.detach())
