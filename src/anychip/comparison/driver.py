"""`anychip.compare`: run first, compare afterwards."""

import math
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from anychip.artifact import Artifact
from anychip.checkpoints.reading import Checkpoint
from anychip.comparison import exchange, language, locating, planning
from anychip.comparison.judging import Judge, named
from anychip.comparison.launcher import Launcher
from anychip.comparison.report import PYTORCH, Report
from anychip.comparison.results import WITNESS, Run
from anychip.comparison.tracer import Tracer
from anychip.comparison.workload import Workload
from anychip.core.records import replace
from anychip.errors import AnychipError, InputError
from anychip.loading import load as load_model
from anychip.loading import opened
from anychip.runtime.parameters import Parameters
from anychip.support import npz
from anychip.support.overwrites import check_outputs
from anychip.support.progress import step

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
) -> Report:
    """Run a compiled model on `devices`, each in a process of its own, and report whether they agree.

    By default, every usable device runs the file's reference inputs, against PyTorch's stored answers. With `inputs`
    (arrays by name, or an .npz file) or other `weights`, the baseline is the CPU, or else the first backend.
    `save` writes the results for another machine, and `load` adds such results; `devices=[]` runs nothing here.
    `locate` finds the first module that diverges. It needs the compiler, or a file from `add_traced_code`.
    A backend that crashes, or takes more than `timeout` seconds, is reported as failed.
    For a quantized language model, `text` is a file on which to measure it against `float_model`: a module, a Hugging
    Face id or folder, or an .anychip file. By default that is the model that was compiled.
    """
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise AnychipError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    artifact, names = opened(source), planning.requested(devices)
    if text is None and float_model is not None:
        raise InputError("The float model is for measuring on a text. Also give text= (--text).")
    windows = None if text is None else language.windows(artifact, text)
    original = None if text is None else language.original(float_model or artifact.manifest.name)
    paths = [Path(load)] if isinstance(load, str | os.PathLike) else list(map(Path, load))
    check_outputs([artifact.origin, inputs, weights, text, float_model, *paths], (save, ".results"))
    workload = Workload.of(artifact, npz.read(inputs) if isinstance(inputs, str | os.PathLike) else inputs)
    # Loaded results can be judged without the weights that gave them.
    weightless = bool(paths) and not names and weights is None and not artifact.has_weights
    fingerprint = None if weightless else Parameters(artifact, weights).fingerprint(artifact.main)
    loaded = exchange.load(paths, artifact, workload, exchange.question(artifact, workload, fingerprint))
    own_weights = loaded.weights == artifact.main.fingerprint
    judge = Judge(artifact.main, workload if own_weights else workload.without_answers())

    with tempfile.TemporaryDirectory(prefix="anychip-") as folder:
        launcher = Launcher(Path(folder), artifact, weights, workload, timeout)
        if weightless:
            planned, reasons = list[Run](), dict.fromkeys(artifact.targets, "The file holds no weights; see --weights.")
        else:
            planned, reasons = planning.plan(artifact, names, launcher)
        tracer = Tracer(artifact, launcher, judge)
        if locate is True:
            tracer.require(planned)
        local = [_run(artifact, launcher, run) for run in planned]
        if local and all(run.rejected for run in (*local, *loaded.runs)):
            raise InputError(str(local[0].failure))
        if locate:
            local = [tracer.traced(run) for run in local]
            local += [] if weightless or names == [] else tracer.witness([*local, *loaded.runs])
    if save is not None and (local or loaded.runs):
        exchange.save(Path(save), artifact, loaded, [*local, *loaded.runs])

    runs = named([*local, *loaded.runs])
    baseline, verdicts = judge.verdicts({name: run for name, run in runs.items() if run.target != WITNESS})
    tolerance = judge.layer_tolerance
    if locate:
        verdicts = locating.locate(verdicts, runs, judge, tolerance)
    ran = {run.target for run in runs.values()}
    not_run = {target: reason for target, reason in reasons.items() if target not in ran}
    why = _why(baseline, inputs is not None, artifact.main.fingerprint is not None)
    if baseline == PYTORCH and artifact.manifest.quantization:
        why += " They are for the quantized model, so a backend's error does not include quantization's."
    cost = artifact.manifest.quantization if own_weights else None
    report = Report(artifact.manifest.name, baseline, why, tuple(verdicts), not_run, tolerance, cost)
    ran_here = [run for run in local if run.failure is None and run.target != WITNESS]
    if windows and original and ran_here:
        with load_model(artifact, ran_here[0].device, weights, check=False) as model:
            return replace(report, fluency=language.fluency(windows, model, original))
    return report


def _run(artifact: Artifact, launcher: Launcher, planned: Run) -> Run:
    if planned.failure is None:
        with step(f"Running {planned.target} on {planned.device} ({planned.description})"):
            planned = launcher.run(planned)
    return replace(planned, code=exchange.code_checksum(artifact, planned.target))


def _why(baseline: str | None, given_inputs: bool, has_answers: bool) -> str:
    if baseline == PYTORCH:
        return "the baseline is PyTorch, by the answers that the file stores for its reference inputs."
    lacking = "these inputs" if given_inputs else "these weights"
    lacking = f"no answers of PyTorch for {lacking}" if has_answers else "no answers of PyTorch"
    return f"the baseline is {baseline or 'missing'}, since the file has {lacking}."
