"""`anychip.tune`: time the configurations of a file's kernels on this machine, and keep the quickest."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing

from anychip import kernels
from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry, Module
from anychip.artifact.selection import selected
from anychip.core.records import replace
from anychip.errors import DeviceError
from anychip.kernels.tuning_table import USUAL, TuningRecord, TuningTable
from anychip.runtime.device import Device
from anychip.support.progress import log
from anychip.targets import TARGETS, backend, backends, devices
from anychip.tuning import calls, operands, points, precompile, worker
from anychip.tuning.race import Job

__all__ = ["tune"]


def tune(
    source: str | os.PathLike[str] | Artifact,
    device: str = "auto",
    *,
    at: Sequence[Mapping[str, int]] = (),
    seconds: float = 300,
    threads: int | None = None,
    entry: str | None = None,
) -> TuningTable:
    """A table for `anychip.compile(..., tuning=)`, which its `save` writes. The file needs no weights.

    It covers every method and the generation step, or only `entry`. Each item of `at` gives values to dynamic sizes,
    such as `{"batch": 8, "sequence": 128}`, for the entries that have them. A configuration is chosen only if it is
    slower at none of them, nor at sizes around them. No new trial starts after `seconds`.
    """
    artifact = Artifact.open(source)
    devices.check_threads(threads)
    wanted = [each.name for each in selected(artifact, entry)]
    chosen, module = _choose_device(artifact, artifact.entries[wanted[0]], device)
    target, deadline = TARGETS[module.target], time.monotonic() + seconds
    entries = [each for each in selected(artifact, None) if target.name in each.targets]
    found = calls.of_sites(entries, target.name, points.by_entry(artifact, entries, at, chosen), wanted)
    work = [each for each in found if operands.can_make(each.site) and kernels.candidates(each.site, target)]
    records = []
    with precompile.compiling([each.site for each in work], target), closing(worker.Racer()) as racer:
        for done, (site, asked, nearby, names) in enumerate(work):
            if (left := deadline - time.monotonic()) <= 0:
                log.warning("The time ran out with %d of %d sites tuned", done, len(work))
                break
            result = racer.race(Job(site, asked, target, chosen, threads, left / (len(work) - done), nearby))
            log.info("%d/%d %s in %s: %s", done + 1, len(work), site.op.lower(), ", ".join(names), result)
            times = {"us": result.us, "usual_us": result.usual_us, "tried": result.tried}
            measured = {"on": chosen.description, "entries": names, "sizes": asked, **times}
            record = TuningRecord.of(site, target, result.config or USUAL)
            records.append(replace(record, measured=measured, reach=work[done].reach if result.config else None))
    return TuningTable(records)


def _choose_device(artifact: Artifact, entry: Entry, request: str) -> tuple[Device, Module]:
    able = {each.name: each.can_tune for each in backends()}
    works = f"Tuning works on {' and '.join(sorted(filter(able.get, able)))}"
    if able.get(name := str(request).strip().lower().partition(":")[0]) is False:
        raise DeviceError(f"{works}, and not on {name}.")
    for device, module in devices.candidates(artifact, entry, request):
        if backend(device.backend).can_tune:
            return device, module
    raise DeviceError(f"{works}, and {artifact} has no code for those that is usable here.")
