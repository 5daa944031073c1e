"""Save results for another machine, and accept loaded ones only if they answer the same question."""

from collections.abc import Sequence
from pathlib import Path

from anychip import __version__
from anychip.artifact import Artifact
from anychip.artifact.artifact import MODULE, PROGRAM
from anychip.comparison import results
from anychip.comparison.results import WITNESS, Results, Run
from anychip.comparison.workload import Workload
from anychip.core.records import replace
from anychip.errors import ArtifactError, InputError, WeightsError
from anychip.support.paths import without_folders

_MOST_ELEMENTS = 1 << 16  # of one output. It is part of the format: two machines must keep the same elements.


def question(artifact: Artifact, workload: Workload, weights: str | None) -> Results:
    """Results with no runs yet. `weights` is their fingerprint, or `None` if this machine has none."""
    checksums = artifact.sections[artifact.main.section(PROGRAM)].checksum, weights or "", workload.reference_checksum
    return Results(artifact.manifest.name, __version__, *checksums, workload.given_checksum)


def code_checksum(artifact: Artifact, target: str) -> str:
    section = artifact.sections.get(artifact.main.section(MODULE + target))
    return section.checksum if section else ""


def save(path: Path, artifact: Artifact, asked: Results, runs: Sequence[Run]) -> None:
    """A large output shrinks to a sample: the one that the file keeps of PyTorch's answer, if it keeps one."""
    cases = [None] * (asked.inputs is not None) + [case.outputs for case in artifact.main.cases]
    small = []
    for run in runs:
        outputs = tuple(
            tuple(
                output.shrunk(stored[position].samples if stored else _MOST_ELEMENTS)
                for position, output in enumerate(call)
            )
            for stored, call in zip(cases, run.outputs, strict=False)
        )
        trace = run.trace and replace(run.trace, failure=run.trace.failure and without_folders(run.trace.failure))
        failure = run.failure and without_folders(run.failure)
        small.append(replace(run, outputs=outputs, failure=failure, trace=trace, source=""))
    results.write(path, replace(asked, runs=tuple(small)))


def load(paths: Sequence[Path], artifact: Artifact, workload: Workload, asked: Results) -> Results:
    """`asked` with the runs in `paths`, and with their weights' fingerprint if it had none."""
    for path in {path.resolve(): path for path in paths}.values():  # results would agree with themselves
        found = results.read(path)
        asked = replace(asked, weights=asked.weights or found.weights)
        _check_question(path, found, artifact, asked)
        for run in found.runs:
            _check_run(path, run, artifact, len(workload.calls))
        asked = replace(asked, runs=(*asked.runs, *(replace(run, source=str(path)) for run in found.runs)))
    return asked


def _check_question(path: Path, found: Results, artifact: Artifact, asked: Results) -> None:
    if (found.program, found.reference) != (asked.program, asked.reference):
        raise ArtifactError(
            f"{path} holds results of another file ({found.name}), not of {artifact}."
            " Copy one compiled file to both machines."
        )
    if found.weights != asked.weights:
        raise WeightsError(
            f"{path} holds results for other weights. Use the same file, and the same --weights, on both machines."
        )
    if found.inputs != asked.inputs:
        way_out = "Leave out --inputs here" if found.inputs is None else "Give the same --inputs here"
        raise InputError(f"{path} holds results for other inputs. {way_out}, or save the results again.")


def _check_run(path: Path, run: Run, artifact: Artifact, calls: int) -> None:
    if run.target != WITNESS and run.code != code_checksum(artifact, run.target):
        raise ArtifactError(
            f"{path} holds results of another file: {artifact} does not have the code for {run.target} that gave them."
            " Copy one compiled file to both machines."
        )
    counts = [len(outputs) for outputs in run.outputs]
    if run.failure is None and counts != [len(artifact.main.signature.result_names)] * calls:
        raise results.damaged(path, f"the results of {run.device} are incomplete")
    trace = run.trace
    if trace and trace.failure is None and [len(row) for row in trace.sketches] != [len(trace.probes)] * calls:
        raise results.damaged(path, f"the trace of {run.device} is incomplete")
