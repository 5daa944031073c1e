"""`anychip.tune`: time the configurations of a file's kernels on this machine, and keep the quickest."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing

from anychip import kernels
from anychip.artifact import Artifact
from anychip.core.records import replace
from anychip.errors import DeviceError
from anychip.kernels import sites
from anychip.kernels.table import USUAL, Table, TuningRecord
from anychip.runtime import devices
from anychip.support.progress import log
from anychip.targets import TARGETS, Target
from anychip.tuning import calls, isolation, warming
from anychip.tuning.race import Job

__all__ = ["tune"]
_BACKENDS = {"cpu", "cuda"}


def tune(
    source: str | os.PathLike[str] | Artifact,
    device: str = "auto",
    *,
    at: Sequence[Mapping[str, int]] = (),
    seconds: float = 300,
    threads: int | None = None,
) -> Table:
    """A table for `anychip.compile(..., tuning=)`, which its `save` writes. The file needs no weights.

    Each item of `at` gives values to the dynamic sizes, such as `{"batch": 8, "sequence": 128}`. A configuration is
    chosen only if it is slower at none of them, nor at sizes around them. No new trial starts after `seconds`.
    """
    artifact = Artifact.open(source)
    devices.check_threads(threads)
    if (backend := str(device).strip().lower().partition(":")[0]) in {*devices.BACKENDS} - _BACKENDS:
        raise DeviceError(f"Tuning works on a CPU and on CUDA, and not on {backend}.")
    options = [
        option for option in devices.candidates(artifact, artifact.main, device) if option[0].backend in _BACKENDS
    ]
    if not options:
        raise DeviceError(
            f"Tuning works on a CPU and on CUDA, and {artifact} has no code for those that is usable here."
        )
    (chosen, module), deadline = options[0], time.monotonic() + seconds
    target, entries = TARGETS[module.target], []
    work = [each for each in calls.of_sites(artifact, module, at) if _is_tunable(each.site, target)]
    with warming.compiling([each.site for each in work], target), closing(isolation.Racer()) as racer:
        for done, (site, asked, nearby) in enumerate(work):
            if (left := deadline - time.monotonic()) <= 0:
                log.warning("The time ran out with %d of %d sites tuned", done, len(work))
                break
            result = racer.race(Job(site, asked, target, chosen, threads, left / (len(work) - done), nearby))
            log.info("%d/%d %s: %s", done + 1, len(work), type(site).__name__.lower(), result)
            times = {"us": result.us, "usual_us": result.usual_us, "tried": result.tried}
            measured = {"on": chosen.description, "sizes": asked, **times}
            reach = work[done].reach if result.config else None
            entries.append(
                replace(TuningRecord.of(site, target, result.config or USUAL), measured=measured, reach=reach)
            )
    return Table(entries)


def _is_tunable(site: sites.Site, target: Target) -> bool:
    return not (target.vectors and getattr(site, "packing", None)) and bool(kernels.candidates(site, target))
