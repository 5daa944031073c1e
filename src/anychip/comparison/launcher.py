"""Start a worker process for each job, and turn its crash or hang into a failed run."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

from anychip import errors
from anychip.artifact import Artifact
from anychip.artifact.artifact import WEIGHT
from anychip.artifact.manifest import Entry
from anychip.artifact.storage import container
from anychip.artifact.storage.container import Section
from anychip.checkpoints.reading import Checkpoint
from anychip.comparison import results, worker
from anychip.comparison.results import Outcome, Run, is_host
from anychip.comparison.workload import Workload
from anychip.core.records import replace
from anychip.runtime.weight_store import WeightStore
from anychip.support import codec, npz, processes
from anychip.support.files import stamp
from anychip.support.progress import log
from anychip.targets import find_backend

# Not multiprocessing: it would run the user's script again, or fork a process that has threads and drivers.
_COMMAND = "import sys; from anychip.comparison.worker import main; main(sys.argv[1])"


class Launcher:
    """The starter of worker processes. Workers read files, so whatever is only in memory is written to `folder`."""

    def __init__(self, folder: Path, artifact: Artifact, weights: Checkpoint | None, timeout: float):
        self._folder, self._timeout, self._weights = folder, timeout, weights
        self._artifact = artifact
        self._file: str | None = None
        self._stamp = artifact.path and stamp(artifact.path)

    def survey(self, entry: Entry, device: str, target: str | None) -> list[Run]:
        """The runs that `device` stands for here. Raises `DeviceError` if there are none.

        If its driver crashes, there is one run, in which `entry` has failed.
        """
        backend = device.partition(":")[0]
        if is_host(backend) or not find_backend(backend):  # there is no driver that could crash
            return worker.survey(self._artifact, entry, device, target)
        stand_in = target or next(module.target for module in entry.modules if module.backend == backend)
        job = worker.Job("survey", "", entry.name, device, target)
        return self._start(job, Run(device, "its driver did not start", stand_in))

    def run(self, workload: Workload, planned: Run, traced: Artifact | None = None) -> Outcome:
        """Run the entry's code, or its traced code in `traced`. Jobs take turns, so none disturbs another's times."""
        entry = workload.entry
        job = worker.Job("run", "", entry.name, planned.device, planned.target)
        if workload.given is not None:
            names, path = [spec.name for spec in entry.signature.inputs], str(self._folder / "inputs.npz")
            npz.write(path, dict(zip(names, workload.given.inputs, strict=True)))
            job = replace(job, inputs=path)
        if traced is not None:
            traced.without_weights().save(path := str(self._folder / "traced.anychip"))
            job = replace(job, traced=path)
        return self._start(job, planned)[0].entries[entry.name]

    def _start(self, job: worker.Job, planned: Run) -> list[Run]:
        self._file = self._file or self._written()
        weights = None if self._weights is None or isinstance(self._weights, Mapping) else os.fspath(self._weights)
        job = replace(job, file=self._file, weights=weights)
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            folder = Path(name)
            (folder / "job").write_bytes(codec.encode(job))
            failure = self._wait(folder)
            if self._file == str(self._artifact.path) and stamp(Path(self._file)) != self._stamp:
                self._file = self._copied()  # the worker may have read another version
                return self._start(job, planned)
            if (folder / "refusal").exists():
                refusal = codec.decode(worker.WorkerError, (folder / "refusal").read_bytes())
                raise getattr(errors, refusal.kind)(refusal.message.replace(self._file, str(self._artifact)))
            if failure:
                return [planned.with_outcome(job.entry, Outcome(failure=failure))]
            return list(results.read(folder / "results").runs)

    def _wait(self, folder: Path) -> str | None:
        """Run a worker to its end. Returns how the worker failed, if it did."""
        command = processes.python(_COMMAND, folder)
        with (folder / "log").open("wb") as output:
            try:
                status = subprocess.call(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=self._timeout
                )
            except subprocess.TimeoutExpired:
                return (
                    f"It gave no answer in {self._timeout:g} s, and was stopped. If it is only slow, raise --timeout."
                )
        if not status and (folder / "results").exists():
            return None
        printed = (folder / "log").read_text(errors="replace").strip()
        log.debug("%s", printed[-20_000:])
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"Its process crashed ({how})" + (f": {printed.splitlines()[-1][:300]}" if printed else ".")

    def _written(self) -> str:
        on_disk = not isinstance(self._weights, Mapping) and _is_on_disk(self._artifact)
        return str(self._artifact.path) if on_disk else self._copied()

    def _copied(self) -> str:
        artifact, path = self._artifact, self._folder / "model.anychip"
        in_memory = isinstance(self._weights, Mapping)
        sections = [item for item in artifact.sections.items() if self._weights is None or not _is_weight(item[0])]
        parameters = WeightStore(artifact, self._weights) if in_memory else None
        made = ((WEIGHT + name, Section.of(parameters.stored(name))) for name in artifact.weights if parameters)
        container.write(path, artifact.manifest, chain(sections, made))
        return str(path)


def _is_weight(section: str) -> bool:
    return section.startswith(WEIGHT)


def _is_on_disk(artifact: Artifact) -> bool:
    """Whether a worker can open the artifact by its path.

    Its file may have been replaced or deleted since it was opened.
    """
    try:
        stored = Artifact.open(artifact.path) if artifact.path else None
    except errors.ArtifactError:
        return False
    return stored is not None and (stored.identity, stored.has_weights) == (artifact.identity, artifact.has_weights)
