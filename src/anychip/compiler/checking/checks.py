"""The reference that one compile is checked against: PyTorch's answers, for the model's weights and for seeded ones."""

from collections.abc import Sequence
from functools import partial

import torch

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.artifact.reference import ReferenceCall
from anychip.compiler.checking import isolated_ops
from anychip.core.dtypes import Array
from anychip.core.methods import FORWARD
from anychip.core.program import Program
from anychip.core.records import replace
from anychip.core.tolerances import MAX_TOLERANCE
from anychip.errors import RefusalError
from anychip.frontend.capture import Capture
from anychip.frontend.reference.oracle import Oracle
from anychip.frontend.subject import Subject
from anychip.models.huggingface import is_transformers
from anychip.models.onnx import rounds_activations
from anychip.quantization import error_metrics, self_checks
from anychip.quantization.simulation import SeededSimulation, Simulation
from anychip.support.progress import announce, log


class Checks:
    """The reference of one method, and the checks that use it."""

    def __init__(self, subject: Subject, captured: Capture, dtype: str | None, keep_example: bool):
        max_length = None
        if subject.method == FORWARD and is_transformers(subject.model):
            from anychip.models.huggingface import causal_lm

            max_length = None if causal_lm.refusal(subject) else causal_lm.max_model_len(subject)
        self._oracle = partial(Oracle, captured, dtype, keep_example)  # made when needed: it holds copies of the model
        rounds = rounds_activations(subject.model)
        self.reference = self._oracle().consult(not subject.packed and not rounds, max_length)
        for call in self.reference.calls if rounds else ():
            _allow_for_rounding(call, subject.model, captured.program.precision)
        self._values, self.calls = captured.values, self.reference.calls
        self.exported = replace(captured.program, signature=self.reference.signature)

    def add_call_from(self, states: Sequence[list[Array]]) -> None:
        """`states` are what calls of the other methods leave behind."""
        if states:
            self.reference = self._oracle().with_call_from(self.reference, states)
            self.calls = self.reference.calls

    def check_passes(self, optimised: Program, will_quantize: bool) -> None:
        """Check the passes in f32.

        That is needed where compiled code is checked loosely, or against a simulation of `optimised` itself.
        """
        exported, reference = self.exported, self.reference
        has_weights = exported.sources.keys() <= self._values.keys()
        if exported.precision in ("f32", "f64") and (has_weights or not will_quantize):
            return
        with announce("Checking the optimised program"):
            if has_weights:
                self_checks.check_passes(
                    Simulation, exported, optimised, self._values, self.calls[0], reference.unrounded
                )
            for call in () if has_weights else reference.seeded[:1]:
                self_checks.check_passes(SeededSimulation, exported, optimised, self._values, call, call.inputs)

    @torch.no_grad()
    def seeded_calls(self, program: Program, quantized: bool) -> list[ReferenceCall]:
        calls = self.reference.seeded
        if not calls or not program.takes_other_weights:
            return []
        if not quantized:
            return calls
        return error_metrics.reanswered(SeededSimulation(program, self._values), {}, calls, bool(program.rounds))

    def check_type(self, entry: Entry) -> None:
        """Refuse a dtype that is too narrow for the model.

        Where no code ran here, PyTorch's own result in the compiled type stands for it.
        """
        if self.reference.too_noisy and not any(module.checked_on for module in entry.modules):
            raise RefusalError(
                f"In {self.exported.precision} the model is too far from its own exact results:"
                f" {self.reference.too_noisy}.\nUse a wider dtype."
            )

    def with_ops(
        self,
        artifact: Artifact,
        name: str,
        calls: Sequence[ReferenceCall],
        seeded: Sequence[ReferenceCall],
        strict: bool,
    ) -> Artifact:
        if not isolated_ops.are_needed(artifact.program(artifact.entries[name]), calls, seeded):
            return artifact
        with announce("Isolating the heavy ops"):
            artifact, failures = isolated_ops.add_ops(artifact, artifact.entries[name], self.reference.workloads)
        for failure in failures:
            if strict or not isolated_ops.checks_every_output([*calls, *seeded]):
                raise RefusalError(f"An op's code cannot be checked on its own. {failure}")
            log.warning("An op is checked only through the model's outputs. %s", failure)
        return artifact


def _allow_for_rounding(call: ReferenceCall, module: object, precision: str) -> None:
    """Widen a call's tolerances for an ONNX graph that rounds its activations, as for our own schemes that do."""
    from anychip.models.onnx.rounding import extra_tolerances

    if call.answers is not None:
        extra = extra_tolerances(module, call.inputs, precision)
        pairs = zip(call.answers, extra, strict=True)
        call.answers, call.refine = (
            [replace(x, tolerance=min(x.tolerance + more, MAX_TOLERANCE)) for x, more in pairs],
            None,
        )
