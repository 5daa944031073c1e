"""The process that touches a driver. It may crash or hang without taking the comparison with it."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.artifact.tracing import Tracing
from anychip.comparison import results
from anychip.comparison.digests import Output, Sketch
from anychip.comparison.results import Results, Run, Trace
from anychip.comparison.workload import Workload
from anychip.core.records import replace
from anychip.errors import AnychipError, DeviceError, InputError
from anychip.runtime.executor import Executor
from anychip.runtime.parameters import Parameters
from anychip.support import codec, npz
from anychip.targets import devices


@dataclass(frozen=True)
class Job:
    task: Literal["survey", "run"]
    file: str
    device: str
    target: str | None
    weights: str | None
    inputs: str | None
    traced: str | None  # a copy of `file` with traced code and no weights


@dataclass(frozen=True)
class Refusal:
    """An `AnychipError`, on its way to the parent."""

    kind: str
    message: str


def survey(artifact: Artifact, device: str, target: str | None) -> list[Run]:
    """The runs that `device` stands for here. Raises `DeviceError` if there are none."""
    found = devices.candidates(artifact, _narrowed(artifact.main, target), device)
    return [Run(chosen.name, chosen.description, module.target) for chosen, module in found]


def _narrowed(entry: Entry, target: str | None) -> Entry:
    modules = tuple(module for module in entry.modules if target in (None, module.target))
    return replace(entry, modules=modules)


def _perform(job: Job) -> list[Run]:
    artifact = Artifact.open(job.file)
    if job.task == "survey":
        return survey(artifact, job.device, job.target)
    workload = Workload.of(artifact, None if job.inputs is None else npz.read(job.inputs))
    tracing = None
    if job.traced is not None:
        artifact = replace(artifact, sections={**artifact.sections, **Artifact.open(job.traced).sections})
        tracing = Tracing.of(artifact)
    first = len(artifact.main.signature.outputs)
    probes = slice(first, first + len(tracing.probes if tracing else ()))
    artifact = tracing.runnable(artifact) if tracing else artifact
    device, module = devices.candidates(artifact, _narrowed(artifact.main, job.target), job.device)[0]
    run, outputs, sketches, call = Run(device.name, device.description, module.target), [], [], None
    try:
        executor = Executor(artifact, artifact.main, device, module, Parameters(artifact, job.weights), None)
        for call in workload.calls:
            values = executor.trial(call)
            sketches.append(tuple(map(Sketch.of, values[probes])))
            del values[probes]
            outputs.append(tuple(map(Output.of, values)))
    except (DeviceError, InputError) as error:
        return [replace(run, failure=str(error), rejected=isinstance(error, InputError) and call is workload.given)]
    return [replace(run, outputs=tuple(outputs), trace=Trace(tracing.probes, tuple(sketches)) if tracing else None)]


def main(folder: str) -> None:
    try:
        runs = _perform(codec.decode(Job, Path(folder, "job").read_bytes()))
        results.write(Path(folder, "results"), Results("", "", "", "", "", None, tuple(runs)))
    except AnychipError as error:
        Path(folder, "refusal").write_bytes(codec.encode(Refusal(type(error).__name__, str(error))))
    sys.stderr.flush()
    os._exit(0)  # some drivers crash or hang as they are torn down, which says nothing about the results
