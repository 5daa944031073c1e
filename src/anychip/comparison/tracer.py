"""Run the traced code beside the ordinary code, building it first where the file has none."""

from collections.abc import Sequence

from anychip.artifact import Artifact
from anychip.artifact.tracing import Tracing
from anychip.comparison import traced, worker
from anychip.comparison.judging import Judge, named
from anychip.comparison.launcher import Launcher
from anychip.comparison.locating import yardstick
from anychip.comparison.results import WITNESS, Run, Trace
from anychip.core.records import replace
from anychip.errors import CompileError, DeviceError
from anychip.support.progress import log, step


class Tracer:
    def __init__(self, artifact: Artifact, launcher: Launcher, judge: Judge):
        self._artifact, self._launcher, self._judge = artifact, launcher, judge

    def require(self, planned: Sequence[Run]) -> None:
        """Raises `CompileError` now, not after the runs, if their traced code can be neither found nor built."""
        if traced.missing(self._artifact, (run.target for run in planned)):
            traced.builder(self._artifact)

    def traced(self, run: Run) -> Run:
        if run.failure is not None:
            return run
        try:
            self._build(run.target)
        except CompileError as error:
            return replace(run, trace=Trace(failure=str(error)))
        twin = self._run(replace(run, outputs=()))
        if twin.trace is None:
            return replace(run, trace=Trace(failure=twin.failure))
        modules = (*self._artifact.main.modules, *Tracing.of(self._artifact).modules)
        ordinary, rebuilt = (module.sites for module in modules if module.target == run.target)
        faithful = self._judge.same_outputs(twin, run)
        return replace(run, trace=replace(twin.trace, faithful=faithful, same_kernels=ordinary == rebuilt))

    def witness(self, runs: Sequence[Run]) -> list[Run]:
        """A run of the CPU code without kernels, if the traces among `runs` have no other to be measured against."""
        traces = [run for run in runs if run.trace and run.trace.failure is None]
        backends = named([run for run in runs if run.target != WITNESS])
        trusted = yardstick(self._judge.verdicts(backends)[1], backends, self._judge)
        if not traces or any(run.target == WITNESS for run in runs) or (trusted and len(traces) > 1):
            return []
        try:
            self._build(WITNESS)
            (planned,) = worker.survey(Tracing.of(self._artifact).runnable(self._artifact), "cpu", WITNESS)
        except (CompileError, DeviceError) as error:
            log.info("There is no second opinion from the CPU code without kernels. %s", error)
            return []
        return [self._run(planned)]

    def _build(self, target: str) -> None:
        if traced.missing(self._artifact, [target]):
            self._artifact = traced.builder(self._artifact)(self._artifact, target)

    def _run(self, planned: Run) -> Run:
        with step(f"Tracing {planned.target} on {planned.device}"):
            return self._launcher.run_traced(planned, self._artifact)
