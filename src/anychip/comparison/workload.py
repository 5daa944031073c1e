"""The calls that every backend makes of one entry: the user's, if there is one, and then the file's reference."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.artifact.reference import ReferenceCall, stored_calls
from anychip.core.dtypes import Array
from anychip.core.program import Signature
from anychip.core.records import replace
from anychip.errors import InputError
from anychip.runtime.checking import step_check
from anychip.runtime.checking.step_check import Prompts
from anychip.runtime.interop.arguments import Arguments
from anychip.support.checksums import checksum


@dataclass(frozen=True)
class Workload:
    """The calls that every backend makes of one entry."""

    entry: Entry
    given: ReferenceCall | None
    reference: list[ReferenceCall]
    result_names: list[str]  # a call's answers are for the first of these
    prompts: tuple[Prompts, ...] = ()  # of a step, for each call

    @staticmethod
    def of(artifact: Artifact, entry: Entry, inputs: Mapping[str, Any] | None = None) -> "Workload":
        if entry.kind == "method":
            given = None if inputs is None else ReferenceCall(_checked(entry.signature, inputs), None)
            return Workload(entry, given, stored_calls(artifact, entry), entry.signature.result_names)
        method = artifact.method_of(entry)
        prompts = step_check.prompts(artifact, method, stored_calls(artifact, method, large=True))
        calls = [replace(each.call, answers=[each.answer] if each.answer else None) for each in prompts]
        sampled = ["logits"] if any(each.answer for each in prompts) else []
        return Workload(entry, None, calls, [*sampled, "prefill logits", "decode logits"], tuple(prompts))

    @property
    def calls(self) -> list[ReferenceCall]:
        return self.reference if self.given is None else [self.given, *self.reference]

    @property
    def names(self) -> list[str]:
        return ["inputs"] * (self.given is not None) + [f"reference {n + 1}" for n in range(len(self.reference))]

    @property
    def given_checksum(self) -> str | None:
        return None if self.given is None else _checksum(self.given.inputs)

    @property
    def reference_checksum(self) -> str:
        return _checksum(array for call in self.reference for array in (*call.inputs, *(call.state or ())))

    def without_answers(self) -> "Workload":
        """The same calls, for other weights than those that PyTorch answered with."""
        return replace(self, reference=[replace(call, answers=None) for call in self.reference])


def _checksum(arrays: Iterable[Array]) -> str:
    return checksum(";".join(f"{list(array.shape)}{checksum(array)}" for array in arrays).encode())


def _checked(signature: Signature, inputs: Mapping[str, Any]) -> list[Array]:
    """The compiled code checks nothing, so the inputs are checked, converted and completed here."""
    if not isinstance(inputs, Mapping):
        names = ", ".join(spec.name for spec in signature.inputs)
        raise InputError(f"inputs takes an .npz file or a dict with {names}, not a {type(inputs).__name__}.")
    arguments = Arguments(signature)
    return arguments.complete(arguments.by_name(inputs))
