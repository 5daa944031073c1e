"""Run the traced code beside the ordinary code, building it first where the file has none."""

from collections.abc import Sequence

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.comparison import traced_code, worker
from anychip.comparison.first_divergence import yardstick
from anychip.comparison.judging import Judge, named
from anychip.comparison.launcher import Launcher
from anychip.comparison.results import WITNESS, Outcome, Run, Trace
from anychip.core.records import replace
from anychip.errors import CompileError, DeviceError
from anychip.support.progress import announce, log
from anychip.targets import HOST


class TraceCollector:
    """The collector of traces, which adds one to each outcome of a run."""

    def __init__(self, artifact: Artifact, launcher: Launcher, judges: Sequence[Judge]):
        self._artifact, self._launcher, self._judges = artifact, launcher, judges

    def require(self, planned: Sequence[Run]) -> None:
        """Raises `CompileError` now, not after the runs, if there is no compiler and the first entry is not traced.

        For a later entry the finding says so, since a traced file of format 1 has no traced step.
        """
        if any(traced_code.find(self._artifact, self._judges[0].workload.entry, run.target) is None for run in planned):
            traced_code.builder(self._artifact)

    def traced(self, run: Run) -> Run:
        """`run` with a trace for each entry that answered."""
        for judge in self._judges:
            if (outcome := run.entries.get(judge.name)) and outcome.failure is None:
                run = run.with_outcome(judge.name, replace(outcome, trace=self._trace(judge, run)))
        return run

    def witness(self, runs: Sequence[Run]) -> list[Run]:
        """A run of the CPU code without kernels, for the entries whose traces have no other to be measured against."""
        witness: Run | None = None
        for judge in (judge for judge in self._judges if _needs_witness(judge, runs)):
            try:
                code = self._build(judge.workload.entry, WITNESS)
                witness = witness or worker.survey(self._artifact, code, HOST, WITNESS)[0]
            except (CompileError, DeviceError) as error:
                log.info("There is no second opinion on %s from the CPU code without kernels. %s", judge.name, error)
                continue
            witness = witness.with_outcome(judge.name, self._run(judge, witness))
        return [witness] if witness else []

    def _trace(self, judge: Judge, run: Run) -> Trace:
        entry = judge.workload.entry
        try:
            code = self._build(entry, run.target)
        except CompileError as error:
            return Trace(failure=str(error))
        twin = self._run(judge, run)
        if twin.trace is None:
            return Trace(failure=twin.failure)
        same_kernels = code.module(run.target).sites == entry.module(run.target).sites
        return replace(
            twin.trace, faithful=judge.same_outputs(twin, run.entries[entry.name]), same_kernels=same_kernels
        )

    def _build(self, entry: Entry, target: str) -> Entry:
        if (found := traced_code.find(self._artifact, entry, target)) is None:
            self._artifact = traced_code.builder(self._artifact)(self._artifact, entry, target)
            found = self._artifact.derived(entry, "traced")
        assert found is not None
        return found

    def _run(self, judge: Judge, run: Run) -> Outcome:
        with announce(f"Tracing {judge.name} for {run.target} on {run.device}"):
            return self._launcher.run(judge.workload, run, self._artifact)


def _needs_witness(judge: Judge, runs: Sequence[Run]) -> bool:
    by_name = named(runs)
    outcomes = judge.outcomes(by_name)
    traces = [outcome for outcome in outcomes.values() if outcome.trace and outcome.trace.failure is None]
    if not traces or any(by_name[name].target == WITNESS for name in outcomes):
        return False
    return len(traces) == 1 or yardstick(judge.verdicts(by_name)[1], by_name, judge) is None
