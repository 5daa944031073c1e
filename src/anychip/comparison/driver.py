"""`anychip.compare`: run first, compare afterwards."""

import math
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from anychip.artifact import Artifact, selection
from anychip.checkpoints.reading import Checkpoint
from anychip.comparison import first_divergence, perplexity, placement, saved_results
from anychip.comparison.judging import Judge, named
from anychip.comparison.launcher import Launcher
from anychip.comparison.report import PYTORCH, Report, Verdict
from anychip.comparison.results import WITNESS, Run
from anychip.comparison.trace_collector import TraceCollector
from anychip.comparison.workload import Workload
from anychip.core.records import replace
from anychip.errors import AnychipError, InputError
from anychip.loading import load as load_model
from anychip.loading import opened
from anychip.runtime.weight_store import WeightStore
from anychip.support import npz
from anychip.support.overwrites import check_outputs
from anychip.support.progress import announce

Location = str | os.PathLike[str]


def compare(
    source: Location | Artifact,
    devices: str | Iterable[str] | None = None,
    inputs: Location | Mapping[str, Any] | None = None,
    weights: Checkpoint | None = None,
    *,
    save: Location | None = None,
    load: Location | Iterable[Location] = (),
    locate: bool | Literal["if possible"] = False,
    timeout: float = 600,
    text: Location | None = None,
    float_model: Any = None,
    entry: str | None = None,
) -> Report:
    """Run a compiled model on `devices`, each in a process of its own, and report whether they agree.

    By default, every usable device runs each method and the generation step on the file's reference inputs, against
    PyTorch's stored answers. `entry` names one of those. With `inputs` (arrays by name, or an .npz file, for `entry` or
    else `forward`) or other `weights`, the baseline is the CPU, or else the first backend.
    `save` writes the results for another machine, and `load` adds such results; `devices=[]` runs nothing here.
    `locate` finds the first module that diverges. It needs the compiler, or a file from `add_traced_code`.
    A backend that crashes, or takes more than `timeout` seconds for an entry, is reported as failed.
    For a quantized language model, `text` is a file on which to measure it against `float_model`: a module, a Hugging
    Face id or folder, or an .anychip file. By default that is the model that was compiled.
    """
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise AnychipError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    artifact, names = opened(source), placement.requested(devices)
    if text is None and float_model is not None:
        raise InputError("The float model is for measuring on a text. Also give text= (--text).")
    windows = None if text is None else perplexity.windows(artifact, text)
    original = None if text is None else perplexity.original(float_model or artifact.manifest.name)
    paths = [Path(load)] if isinstance(load, str | os.PathLike) else list(map(Path, load))
    check_outputs([artifact.origin, inputs, weights, text, float_model, *paths], (save, ".results"))
    given = npz.read(inputs) if isinstance(inputs, str | os.PathLike) else inputs
    workloads, not_run = _workloads(artifact, entry, given)
    # Loaded results can be judged without the weights that gave them.
    weightless = bool(paths) and not names and weights is None and not artifact.has_weights
    parameters = None if weightless else WeightStore(artifact, weights)
    loaded = saved_results.load(paths, artifact, workloads, saved_results.questions(artifact, workloads, parameters))
    judges, own_weights = [], True
    for name, workload in workloads.items():
        answered = loaded.entries[name].weights == artifact.method_of(workload.entry).fingerprint
        judges.append(Judge(workload if answered else workload.without_answers()))
        own_weights &= answered

    local, reasons = list[Run](), dict.fromkeys(artifact.targets, "The file holds no weights; see --weights.")
    if parameters:
        with tempfile.TemporaryDirectory(prefix="anychip-") as folder:
            launcher = Launcher(Path(folder), artifact, weights, timeout)
            local, reasons = _run_here(artifact, judges, names, launcher, loaded.runs, locate)
    if save is not None and (local or loaded.runs):
        saved_results.save(Path(save), workloads, loaded, [*local, *loaded.runs])

    runs = named([*local, *loaded.runs])
    ran = {run.target for run in runs.values()}
    not_run |= {target: reason for target, reason in reasons.items() if target not in ran}
    report = _report(artifact, judges, runs, not_run, bool(locate))
    if own_weights:
        report = replace(report, quantization=artifact.manifest.quantization)
    ran_here = [run for run in local if run.target != WITNESS and not any(x.failure for x in run.entries.values())]
    if windows and original and ran_here:
        with load_model(artifact, ran_here[0].device, weights, check=False) as model:
            return replace(report, fluency=perplexity.fluency(windows, model, original))
    return report


def _workloads(
    artifact: Artifact, name: str | None, inputs: Mapping[str, Any] | None
) -> tuple[dict[str, Workload], dict[str, str]]:
    """Each entry's calls, or else why it has none."""
    taker = None if inputs is None else selection.method(artifact, name)
    found = [
        Workload.of(artifact, entry, inputs if entry is taker else None) for entry in selection.selected(artifact, name)
    ]
    idle = {each.entry.name: "The file has no reference inputs for it." for each in found if not each.calls}
    if len(idle) == len(found):
        raise InputError(f"{artifact} has no reference inputs for {', '.join(idle)}. Give inputs= (--inputs).")
    return {each.entry.name: each for each in found if each.calls}, idle


def _run_here(
    artifact: Artifact,
    judges: Sequence[Judge],
    names: list[str] | None,
    launcher: Launcher,
    loaded: Sequence[Run],
    locate: bool | Literal["if possible"],
) -> tuple[list[Run], dict[str, str]]:
    """This machine's runs, and for each target that has none, the reason."""
    planned, reasons = placement.plan(artifact, judges[0].workload.entry, names, launcher)
    tracer = TraceCollector(artifact, launcher, judges)
    if locate is True:
        tracer.require(planned)
    runs = planned
    for judge in judges:
        runs = [_run(artifact, launcher, judge.workload, *pair) for pair in zip(planned, runs, strict=True)]
        outcomes = [run.entries[judge.name] for run in (*runs, *loaded) if judge.name in run.entries]
        if runs and outcomes and all(outcome.rejected for outcome in outcomes):
            raise InputError(str(outcomes[0].failure))
    if locate:
        runs = [tracer.traced(run) for run in runs]
        runs += [] if names == [] else tracer.witness([*runs, *loaded])
    return runs, reasons


def _run(artifact: Artifact, launcher: Launcher, workload: Workload, planned: Run, run: Run) -> Run:
    """`run` with one more entry. If the driver crashed while it was `planned`, every entry fails so."""
    entry = workload.entry
    if run.target not in entry.targets:
        return run
    if (outcome := next(iter(planned.entries.values()), None)) is None:
        with announce(f"Running {entry.name} for {run.target} on {run.device} ({run.description})"):
            outcome = launcher.run(workload, planned)
    return run.with_outcome(entry.name, replace(outcome, code=saved_results.code_checksum(artifact, entry, run.target)))


def _report(
    artifact: Artifact, judges: Sequence[Judge], runs: Mapping[str, Run], not_run: dict[str, str], locate: bool
) -> Report:
    baselines, by_entry = {}, {}
    for judge in judges:
        baselines[judge.name], found = judge.verdicts(runs)
        by_entry[judge.name] = first_divergence.locate(found, runs, judge) if locate else found
    verdicts = tuple(
        Verdict(
            name, run.device, run.description, run.target, {x: by_entry[x][name] for x in by_entry if x in run.entries}
        )
        for name, run in runs.items()
        if run.target != WITNESS
    )
    unanswered = [judge for judge in judges if not judge.pytorch_suffices]
    baseline = baselines[unanswered[0].name] if unanswered else PYTORCH
    why = _why(artifact, baseline, unanswered[0].workload if unanswered else None)
    tolerance = max(judge.layer_tolerance for judge in judges)
    return Report(artifact.manifest.name, tuple(by_entry), baseline, why, verdicts, not_run, tolerance)


def _why(artifact: Artifact, baseline: str | None, unanswered: Workload | None) -> str:
    if unanswered is None:
        quantized = " They are for the quantized model, so a backend's error does not include quantization's."
        words = "the baseline is PyTorch, by the answers that the file stores for its reference inputs."
        return words + quantized if artifact.manifest.quantization else words
    lacking = "no answers of PyTorch"
    if artifact.method_of(unanswered.entry).fingerprint is not None:
        lacking += " for these weights" if unanswered.given is None else " for these inputs"
    return f"the baseline is {baseline or 'missing'}, since the file has {lacking}."
