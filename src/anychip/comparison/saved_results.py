"""Save results for another machine, and accept loaded ones only if they answer the same question."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from anychip import __version__
from anychip.artifact import Artifact
from anychip.artifact.artifact import MODULE, PROGRAM
from anychip.artifact.manifest import Entry
from anychip.comparison import results
from anychip.comparison.results import WITNESS, Outcome, Results, Run, RunChecksums
from anychip.comparison.workload import Workload
from anychip.core.records import replace
from anychip.errors import ArtifactError, InputError, WeightsError
from anychip.runtime.weight_store import WeightStore
from anychip.support.paths import without_folders

_MAX_ELEMENTS = 1 << 16  # of one output. It is part of the format: two machines must keep the same elements.
_COPY = "Copy one compiled file to both machines."


def questions(
    artifact: Artifact, workloads: Mapping[str, Workload], parameters: WeightStore | None
) -> dict[str, RunChecksums]:
    """The checksums of what each entry is run on. `parameters` is `None` if this machine has no weights."""
    methods = {artifact.method_of(workload.entry).name for workload in workloads.values()}
    weights = {name: parameters.fingerprint(artifact.entries[name]) if parameters else None for name in methods}
    found = {}
    for name, workload in workloads.items():
        program, fingerprint = artifact.sections[workload.entry.section(PROGRAM)], weights[workload.entry.of or name]
        found[name] = RunChecksums(
            program.checksum, fingerprint or "", workload.reference_checksum, workload.given_checksum
        )
    return found


def code_checksum(artifact: Artifact, entry: Entry, target: str) -> str:
    section = artifact.sections.get(entry.section(MODULE + target))
    return section.checksum if section else ""


def save(path: Path, workloads: Mapping[str, Workload], asked: Results, runs: Sequence[Run]) -> None:
    small = [
        replace(run, entries={name: _shrunk(each, workloads[name]) for name, each in run.entries.items()}, source="")
        for run in runs
    ]
    results.write(path, replace(asked, runs=tuple(small)))


def _shrunk(outcome: Outcome, workload: Workload) -> Outcome:
    """An outcome that is small enough to save.

    A large output shrinks to a sample: the one that the file keeps of PyTorch's answer, if it keeps one.
    """
    outputs = []
    for call, its_outputs in zip(workload.calls, outcome.outputs, strict=False):
        counts = {position: answer.values.size for position, answer in enumerate(call.answers or ())}
        outputs.append(tuple(output.shrunk(counts.get(n, _MAX_ELEMENTS)) for n, output in enumerate(its_outputs)))
    trace, failure = outcome.trace, outcome.failure
    trace = trace and replace(trace, failure=trace.failure and without_folders(trace.failure))
    return replace(outcome, outputs=tuple(outputs), failure=failure and without_folders(failure), trace=trace)


def load(
    paths: Sequence[Path], artifact: Artifact, workloads: Mapping[str, Workload], asked: Mapping[str, RunChecksums]
) -> Results:
    """The runs in `paths`, with the entries that are `asked`. A question with no weights gets those of the runs."""
    questions, runs = dict(asked), list[Run]()
    for path in {path.resolve(): path for path in paths}.values():  # results would agree with themselves
        found = results.read(path)
        if not found.entries.keys() <= artifact.entries.keys():
            raise _of_another_file(path, found, artifact)
        if not (shared := [name for name in asked if name in found.entries]):
            raise InputError(f"{path} holds results for {', '.join(found.entries)}, and none for {', '.join(asked)}.")
        for name in shared:
            questions[name] = replace(asked[name], weights=questions[name].weights or found.entries[name].weights)
            _check_question(path, found, name, artifact, questions[name])
        for run in found.runs:
            entries = {name: run.entries[name] for name in shared if name in run.entries}
            for name in entries:
                _check_outcome(path, run, artifact, workloads[name])
            runs += [replace(run, entries=entries, source=str(path))] if entries else []
    return Results(artifact.manifest.name, __version__, questions, tuple(runs))


def _of_another_file(path: Path, found: Results, artifact: Artifact) -> ArtifactError:
    return ArtifactError(f"{path} holds results of another file ({found.name}), not of {artifact}. {_COPY}")


def _check_question(path: Path, found: Results, entry: str, artifact: Artifact, asked: RunChecksums) -> None:
    answered = found.entries[entry]
    if (answered.program, answered.reference) != (asked.program, asked.reference):
        raise _of_another_file(path, found, artifact)
    if answered.weights != asked.weights:
        raise WeightsError(
            f"{path} holds results for other weights. Use the same file, and the same --weights, on both machines."
        )
    if answered.inputs != asked.inputs:
        way_out = "Leave out --inputs here" if answered.inputs is None else "Give the same --inputs here"
        raise InputError(f"{path} holds results for other inputs. {way_out}, or save the results again.")


def _check_outcome(path: Path, run: Run, artifact: Artifact, workload: Workload) -> None:
    outcome = run.entries[workload.entry.name]
    if run.target != WITNESS and outcome.code != code_checksum(artifact, workload.entry, run.target):
        raise ArtifactError(
            f"{path} holds results of another file: {artifact} does not have the code for {run.target} that gave them."
            f" {_COPY}"
        )

    def is_whole(rows: Sequence[Sequence[object]], width: int) -> bool:
        optional = [bool(call.work) for call in workload.calls]
        fits = (len(row) == width or (may_lack and not row) for row, may_lack in zip(rows, optional, strict=True))
        return len(rows) == len(optional) and all(fits)

    if outcome.failure is None and not is_whole(outcome.outputs, len(workload.result_names)):
        raise results.damaged(path, f"the results of {run.device} are incomplete")
    trace = outcome.trace
    if trace and trace.failure is None and not is_whole(trace.sketches, len(trace.probes)):
        raise results.damaged(path, f"the trace of {run.device} is incomplete")
