"""From what the backends answered for one entry to a verdict on each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from anychip.comparison.report import PYTORCH, EntryVerdict, Measure, Status
from anychip.comparison.results import WITNESS, Outcome, Run, is_host
from anychip.comparison.workload import Workload
from anychip.core.dtypes import NUMPY
from anychip.core.tolerances import TOLERANCES, rounding_noise, tolerance_for


def named(runs: Sequence[Run]) -> dict[str, Run]:
    """Short unique names. CPUs come first, and local runs before loaded ones: that is the order of trust."""
    crowded = Counter((run.device, run.source) for run in runs if run.target != WITNESS)
    names: dict[str, Run] = {}
    for run in sorted(runs, key=lambda run: (run.target == WITNESS, not is_host(run.target), bool(run.source))):
        name = f"{run.device} without kernels" if run.target == WITNESS else run.device
        name += f" as {run.target}" if run.target != WITNESS and crowded[run.device, run.source] > 1 else ""
        name += f" from {run.source}" if run.source else ""
        while name in names:
            name += "'"
        names[name] = run
    return names


@dataclass(frozen=True)
class Judge:
    """The judge of one entry, which compares its outcomes with PyTorch's answers and with each other."""

    workload: Workload

    @property
    def name(self) -> str:
        return self.workload.entry.name

    @property
    def pytorch_suffices(self) -> bool:
        return all(call.answers is not None for call in self.workload.calls)

    @property
    def layer_tolerance(self) -> float:
        program = self.workload.entry.program
        return TOLERANCES[program.precision] + rounding_noise(program.rounds)

    def outcomes(self, runs: Mapping[str, Run]) -> dict[str, Outcome]:
        """This entry's outcome in each run that has one."""
        return {name: run.entries[self.name] for name, run in runs.items() if self.name in run.entries}

    def verdicts(self, runs: Mapping[str, Run]) -> tuple[str | None, dict[str, EntryVerdict]]:
        """The baseline, and the verdicts by the runs' names. The witness gets none.

        PyTorch's stored answers come first wherever they apply, so a backend that fails them is never the yardstick.
        """
        outcomes = {name: each for name, each in self.outcomes(runs).items() if runs[name].target != WITNESS}
        answered = {name: outcome for name, outcome in outcomes.items() if outcome.failure is None}
        stored = {name: list(self.against_pytorch(outcome)) for name, outcome in answered.items()}
        sound = [name for name in answered if all(measure.ok for measure in stored[name])]
        peer = next(iter(sound or (() if self.pytorch_suffices else answered)), None)
        verdicts = {}
        for name, outcome in outcomes.items():
            measures = stored.get(name, [])
            if peer is not None and name in answered and name != peer:
                measures = [*self._against_peer(outcome, peer, outcomes[peer]), *measures]
            status = self._status(outcome, measures, name == peer, len(answered))
            verdicts[name] = EntryVerdict(status, tuple(measures), outcome.failure or outcome.mismatch, outcome.timings)
        return PYTORCH if self.pytorch_suffices else peer, verdicts

    def _status(self, outcome: Outcome, measures: list[Measure], is_peer: bool, answered: int) -> Status:
        if outcome.failure is not None:
            return "failed"
        if outcome.mismatch or not all(measure.ok for measure in measures):
            return "differs"
        if is_peer and not self.pytorch_suffices:
            return "baseline" if answered > 1 else "not compared"
        return "agrees" if measures else "not compared"

    def against_pytorch(self, outcome: Outcome) -> Iterator[Measure]:
        for name, call, outputs in zip(self.workload.names, self.workload.calls, outcome.outputs, strict=True):
            for answer, output in zip(call.answers or (), outputs, strict=False):
                found = output.against_answer(answer.shape, answer.values)
                sampled = answer.values.shape != answer.shape or bool(self.workload.prompts)
                yield Measure(self.name, name, answer.name, PYTORCH, found, answer.tolerance, sampled)

    def _against_peer(self, outcome: Outcome, peer_name: str, peer: Outcome) -> Iterator[Measure]:
        """Compare with another backend what PyTorch has no answer for, and what the file keeps only a sample of."""
        calls = zip(self.workload.names, self.workload.calls, outcome.outputs, peer.outputs, strict=True)
        for name, call, outputs, expected in calls:
            whole = {n for n, answer in enumerate(call.answers or ()) if answer.values.shape == answer.shape}
            for position, (ours, theirs) in enumerate(zip(outputs, expected, strict=False)):
                if position not in whole:
                    # Both sides round, so they may be twice as far apart as either is from the exact result.
                    tolerance = 2 * self._tolerance(position, ours.dtype)
                    output, sampled = self.workload.result_names[position], not (ours.is_whole and theirs.is_whole)
                    yield Measure(self.name, name, output, peer_name, ours.against(theirs), tolerance, sampled)

    def same_outputs(self, outcome: Outcome, other: Outcome) -> bool:
        return all(
            ours.against(theirs).within(self._tolerance(position, ours.dtype))
            for outputs, expected in zip(outcome.outputs, other.outputs, strict=True)
            for position, (ours, theirs) in enumerate(zip(outputs, expected, strict=False))
        )

    def _tolerance(self, position: int, dtype: str) -> float:
        """The stored tolerances allow for the rounding that PyTorch itself showed on this output."""
        position = 0 if self.workload.prompts else position  # all of a step's are logits
        stored = [call.answers[position].tolerance for call in self.workload.reference if call.answers]
        program = self.workload.entry.program
        return max(stored, default=tolerance_for(NUMPY[dtype], program.precision) + rounding_noise(program.rounds))
