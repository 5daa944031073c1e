"""Make a workload's calls on one device, keep what they answer, and time them."""

from collections.abc import Sequence

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry, Module
from anychip.comparison.digests import Output, Sketch
from anychip.comparison.results import Outcome, Trace
from anychip.comparison.workload import Workload
from anychip.core.dtypes import Array
from anychip.errors import DeviceError, InputError, MismatchError
from anychip.profiling.timing import Budget, SyntheticSteps, Timing, time_method
from anychip.runtime.checking.verification import can_afford
from anychip.runtime.device import Device
from anychip.runtime.executor import Executor
from anychip.runtime.method import Method
from anychip.runtime.stepper import Stepper
from anychip.runtime.weight_store import WeightStore

_BUDGET = Budget(seconds=0.2, min_calls=3, patience=1.0)
_PROMPT_TOKENS = 32


def run(
    artifact: Artifact, entry: Entry, device: Device, module: Module, parameters: WeightStore, workload: Workload
) -> Outcome:
    """Make the workload's calls on one device.

    `entry` is the workload's, or that one's traced code, which is not timed.
    """
    answers = _Answers(entry)
    try:
        if workload.entry.kind == "step":
            return _steps(Stepper(artifact, entry, device, module, parameters, None), artifact, workload, answers)
        return _calls(Executor(artifact, entry, device, module, parameters, None), workload, answers)
    except (DeviceError, InputError, MismatchError) as error:
        rejected = isinstance(error, InputError) and workload.given is not None and not answers.outputs
        return Outcome(failure=str(error), rejected=rejected)


class _Answers:
    """Digests of an entry's outputs and probes, call by call."""

    def __init__(self, entry: Entry):
        self.probes, self.is_traced = entry.probes, entry.kind == "traced"
        self.outputs, self._sketches = list[tuple[Output, ...]](), list[tuple[Sketch, ...]]()

    def add(self, outputs: Sequence[Array], probes: Sequence[Array]) -> None:
        self.outputs.append(tuple(map(Output.of, outputs)))
        self._sketches.append(tuple(map(Sketch.of, probes)))

    def outcome(self, timings: tuple[Timing, ...] = (), mismatch: str | None = None) -> Outcome:
        trace = Trace(self.probes, tuple(self._sketches)) if self.is_traced else None
        return Outcome(outputs=tuple(self.outputs), mismatch=mismatch, timings=timings, trace=trace)


def _calls(executor: Executor, workload: Workload, answers: _Answers) -> Outcome:
    signature = workload.entry.signature
    first, end = len(signature.outputs), len(signature.outputs) + len(answers.probes)
    for values in map(executor.trial, workload.calls):
        answers.add([*values[:first], *values[end:]], values[first:end])
    if answers.is_traced:
        return answers.outcome()
    inputs = {spec.name: array for spec, array in zip(signature.inputs, workload.calls[0].inputs, strict=True)}
    return answers.outcome((time_method(workload.names[0], Method(executor), inputs, _BUDGET, executor.reset),))


def _steps(stepper: Stepper, artifact: Artifact, workload: Workload, answers: _Answers) -> Outcome:
    mismatch = None
    for prompts in workload.prompts:
        if not can_afford(stepper.device, prompts.call) or (prompts.call.work and answers.is_traced):
            answers.add((), ())
            continue
        logits, wrong, probes = prompts.run(stepper)
        sample = [prompts.sample(logits)] if prompts.answer else []
        joined = [np.concatenate([value.ravel() for value in steps]) for steps in zip(*probes, strict=True)]
        answers.add([*sample, logits[~prompts.decoded], logits[prompts.decoded]], joined)
        mismatch = mismatch or (wrong and f"Its sampling is wrong: {wrong}.")
    if answers.is_traced:
        return answers.outcome()
    return answers.outcome(SyntheticSteps(stepper, artifact, None, default=_PROMPT_TOKENS).timings(_BUDGET), mismatch)
