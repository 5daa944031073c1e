"""The process that touches a driver. It may crash or hang without taking the comparison with it."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.comparison import results, trials
from anychip.comparison.results import Results, Run
from anychip.comparison.workload import Workload
from anychip.core.records import replace
from anychip.errors import AnychipError
from anychip.runtime.weight_store import WeightStore
from anychip.support import codec, npz
from anychip.targets import devices


@dataclass(frozen=True)
class Job:
    """The task of one worker process."""

    task: Literal["survey", "run"]
    file: str
    entry: str
    device: str
    target: str | None
    weights: str | None = None
    inputs: str | None = None
    traced: str | None = None  # a copy of `file` with traced code and no weights


@dataclass(frozen=True)
class WorkerError:
    """An `AnychipError`, on its way to the parent."""

    kind: str
    message: str


def survey(artifact: Artifact, entry: Entry, device: str, target: str | None) -> list[Run]:
    """The runs that `device` stands for here. Raises `DeviceError` if there are none."""
    found = devices.candidates(artifact, _narrowed(entry, target), device)
    return [Run(chosen.name, chosen.description, module.target) for chosen, module in found]


def _narrowed(entry: Entry, target: str | None) -> Entry:
    return replace(entry, modules=tuple(module for module in entry.modules if target in (None, module.target)))


def _perform(job: Job) -> list[Run]:
    artifact = Artifact.open(job.file)
    entry = artifact.entries[job.entry]
    if job.task == "survey":
        return survey(artifact, entry, job.device, job.target)
    workload = Workload.of(artifact, entry, None if job.inputs is None else npz.read(job.inputs))
    if job.traced is not None:
        copy = Artifact.open(job.traced)
        artifact = replace(artifact, manifest=copy.manifest, sections={**artifact.sections, **copy.sections})
        entry = artifact.derived(entry, "traced") or entry
    device, module = devices.candidates(artifact, _narrowed(entry, job.target), job.device)[0]
    outcome = trials.run(artifact, entry, device, module, WeightStore(artifact, job.weights), workload)
    return [Run(device.name, device.description, module.target, {job.entry: outcome})]


def main(folder: str) -> None:
    try:
        runs = _perform(codec.decode(Job, Path(folder, "job").read_bytes()))
        results.write(Path(folder, "results"), Results("", "", {}, tuple(runs)))
    except AnychipError as error:
        Path(folder, "refusal").write_bytes(codec.encode(WorkerError(type(error).__name__, str(error))))
    sys.stderr.flush()
    os._exit(0)  # some drivers crash or hang as they are torn down, which says nothing about the results
