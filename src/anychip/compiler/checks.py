"""What one compile checks its steps against: PyTorch's answers, for the model's weights and for seeded ones."""

from collections.abc import Sequence

import torch

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.artifact.reference import Call
from anychip.compiler import isolated
from anychip.core.methods import FORWARD
from anychip.core.program import Program
from anychip.core.records import replace
from anychip.errors import RefusalError
from anychip.frontend.capture import Capture
from anychip.frontend.reference.oracle import Oracle
from anychip.frontend.subject import Subject
from anychip.models.huggingface import is_transformers
from anychip.quantization import checking, measuring
from anychip.quantization.simulation import SeededSimulation, Simulation
from anychip.support.progress import log, step


class Checks:
    """Of one method."""

    def __init__(self, subject: Subject, captured: Capture, dtype: str | None, keep_example: bool):
        longest = None
        if subject.method == FORWARD and is_transformers(subject.model):
            from anychip.models.huggingface import decoder

            longest = None if decoder.refusal(subject) else decoder.longest(subject)
        self.reference = Oracle(captured, dtype, keep_example).consult(not subject.packed, longest)
        self._values, self.calls = captured.values, self.reference.calls
        self.exported = replace(captured.program, signature=self.reference.signature)

    def check_passes(self, optimised: Program, will_quantize: bool) -> None:
        """Needed where compiled code is checked loosely, or against a simulation of `optimised` itself."""
        exported, reference = self.exported, self.reference
        has_weights = exported.sources.keys() <= self._values.keys()
        if exported.precision in ("f32", "f64") and (has_weights or not will_quantize):
            return
        with step("Checking the optimised program"):
            if has_weights:
                checking.check_passes(Simulation, exported, optimised, self._values, self.calls[0], reference.unrounded)
            for call in () if has_weights else reference.seeded[:1]:
                checking.check_passes(SeededSimulation, exported, optimised, self._values, call, call.inputs)

    @torch.no_grad()
    def seeded_calls(self, program: Program, quantized: bool) -> list[Call]:
        calls = self.reference.seeded
        if not calls or not program.takes_other_weights:
            return []
        if not quantized:
            return calls
        return measuring.reanswered(SeededSimulation(program, self._values), {}, calls, bool(program.rounds))

    def check_type(self, entry: Entry) -> None:
        """Where no code ran here, PyTorch's own result in the compiled type stands for it."""
        if self.reference.too_noisy and not any(module.checked_on for module in entry.modules):
            raise RefusalError(
                f"In {self.exported.precision} the model is too far from its own exact results:"
                f" {self.reference.too_noisy}.\nUse a wider dtype."
            )

    def with_ops(
        self, artifact: Artifact, name: str, calls: Sequence[Call], seeded: Sequence[Call], strict: bool
    ) -> Artifact:
        if not isolated.are_needed(artifact.entries[name].program, calls, seeded):
            return artifact
        with step("Isolating the heavy ops"):
            artifact, failures = isolated.add_ops(artifact, artifact.entries[name], self.reference.workloads)
        for failure in failures:
            if strict or not isolated.checks_every_output([*calls, *seeded]):
                raise RefusalError(f"An op's code cannot be checked on its own. {failure}")
            log.warning("An op is checked only through the model's outputs. %s", failure)
        return artifact
