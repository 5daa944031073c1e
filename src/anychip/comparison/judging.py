"""From what the backends answered to a verdict on each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from anychip.artifact.manifest import Entry
from anychip.comparison.report import PYTORCH, Measure, Verdict
from anychip.comparison.results import WITNESS, Run
from anychip.comparison.workload import Workload
from anychip.core.dtypes import NUMPY
from anychip.core.tolerances import TOLERANCES, rounding_noise, tolerance_for


def named(runs: Sequence[Run]) -> dict[str, Run]:
    """Short unique names. CPUs come first, and local runs before loaded ones: that is the order of trust."""
    crowded = Counter((run.device, run.source) for run in runs if run.target != WITNESS)
    names: dict[str, Run] = {}
    for run in sorted(runs, key=lambda run: (run.target == WITNESS, not run.is_cpu, bool(run.source))):
        name = "cpu without kernels" if run.target == WITNESS else run.device
        name += f" as {run.target}" if run.target != WITNESS and crowded[run.device, run.source] > 1 else ""
        name += f" from {run.source}" if run.source else ""
        while name in names:
            name += "'"
        names[name] = run
    return names


@dataclass(frozen=True)
class Judge:
    entry: Entry
    workload: Workload

    @property
    def pytorch_suffices(self) -> bool:
        return all(call.answers is not None for call in self.workload.calls)

    @property
    def layer_tolerance(self) -> float:
        program = self.entry.program
        return TOLERANCES[program.precision] + rounding_noise(program.rounds)

    def verdicts(self, runs: Mapping[str, Run]) -> tuple[str | None, list[Verdict]]:
        """The baseline, and the verdicts.

        PyTorch's stored answers come first wherever they apply, so a backend that fails them is never the yardstick.
        """
        answered = {name: run for name, run in runs.items() if run.failure is None}
        stored = {name: list(self.against_pytorch(run)) for name, run in answered.items()}
        sound = [name for name in answered if all(measure.ok for measure in stored[name])]
        peer = next(iter(sound or (() if self.pytorch_suffices else answered)), None)
        verdicts = []
        for name, run in runs.items():
            measures = stored.get(name, [])
            if peer is not None and name in answered and name != peer:
                measures = [*self._against_peer(run, peer, runs[peer]), *measures]
            verdicts.append(self._verdict(name, run, measures, name == peer, len(answered)))
        return PYTORCH if self.pytorch_suffices else peer, verdicts

    def _verdict(self, name: str, run: Run, measures: list[Measure], is_peer: bool, answered: int) -> Verdict:
        facts = name, run.device, run.description, run.target
        if run.failure is not None:
            return Verdict(*facts, "failed", failure=run.failure)
        if not all(measure.ok for measure in measures):
            return Verdict(*facts, "differs", tuple(measures))
        if is_peer and not self.pytorch_suffices:
            return Verdict(*facts, "baseline" if answered > 1 else "not compared", tuple(measures))
        return Verdict(*facts, "agrees" if measures else "not compared", tuple(measures))

    def against_pytorch(self, run: Run) -> Iterator[Measure]:
        for name, call, outputs in zip(self.workload.names, self.workload.calls, run.outputs, strict=True):
            for answer, output in zip(call.answers or (), outputs, strict=False):
                found = output.against_answer(answer.shape, answer.values)
                yield Measure(name, answer.name, PYTORCH, found, answer.tolerance, answer.values.shape != answer.shape)

    def _against_peer(self, run: Run, peer_name: str, peer: Run) -> Iterator[Measure]:
        """What PyTorch has no answer for, and what the file keeps only a sample of."""
        calls = zip(self.workload.names, self.workload.calls, run.outputs, peer.outputs, strict=True)
        for name, call, outputs, expected in calls:
            for position, (ours, theirs) in enumerate(zip(outputs, expected, strict=True)):
                if call.answers is None or call.answers[position].values.shape != call.answers[position].shape:
                    # Both sides round, so they may be twice as far apart as either is from the exact result.
                    tolerance = 2 * self._tolerance(position, ours.dtype)
                    output = self.entry.program.signature.result_names[position]
                    sampled = not (ours.is_whole and theirs.is_whole)
                    yield Measure(name, output, peer_name, ours.against(theirs), tolerance, sampled)

    def same_outputs(self, run: Run, other: Run) -> bool:
        return all(
            ours.against(theirs).within(self._tolerance(position, ours.dtype))
            for outputs, expected in zip(run.outputs, other.outputs, strict=True)
            for position, (ours, theirs) in enumerate(zip(outputs, expected, strict=True))
        )

    def _tolerance(self, position: int, dtype: str) -> float:
        """The stored tolerances allow for the rounding that PyTorch itself showed on this output."""
        stored = [call.answers[position].tolerance for call in self.workload.reference if call.answers]
        program = self.entry.program
        return max(stored, default=tolerance_for(NUMPY[dtype], program.precision) + rounding_noise(program.rounds))
