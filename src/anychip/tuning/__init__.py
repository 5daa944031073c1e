"""`anychip.tune`: time the configurations of a file's kernels on this machine, and keep the quickest."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from anychip import kernels, sizes
from anychip.artifact import Artifact
from anychip.artifact.manifest import Module
from anychip.errors import DeviceError, InputError
from anychip.kernels import sites
from anychip.kernels.table import USUAL, Table, entry_for
from anychip.progress import log
from anychip.runtime import devices
from anychip.targets import TARGETS, Target
from anychip.tuning import isolation, warming
from anychip.tuning.race import Job

__all__ = ["tune"]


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
    chosen only if it is slower at none of them. No new trial starts after `seconds`.
    """
    artifact = Artifact.open(source)
    devices.check_threads(threads)
    options = [option for option in devices.candidates(artifact, device) if option[0].backend in ("cpu", "cuda")]
    if not options:
        raise DeviceError(
            f"Tuning works on a CPU and on CUDA, and {artifact} has no code for those that is usable here."
        )
    (chosen, module), deadline = options[0], time.monotonic() + seconds
    target, entries = TARGETS[module.target], []
    work = [(site, calls) for site, calls in _sites(module, _points(artifact, at)) if _is_tunable(site, target)]
    with warming.compiling([site for site, _ in work], target), closing(isolation.Racer()) as racer:
        for done, (site, calls) in enumerate(work):
            if (left := deadline - time.monotonic()) <= 0:
                log.warning("The time ran out with %d of %d sites tuned", done, len(work))
                break
            result = racer.race(Job(site, calls, target, chosen, threads, left / (len(work) - done)))
            log.info("%d/%d %s: %s", done + 1, len(work), type(site).__name__.lower(), result)
            times = {"us": result.us, "usual_us": result.usual_us, "tried": result.tried}
            measured = {"on": chosen.description, "sizes": calls, **times}
            entries.append(replace(entry_for(site, target, result.config or USUAL), measured=measured))
    return Table(entries)


def _is_tunable(site: sites.Site, target: Target) -> bool:
    return not (target.vectors and getattr(site, "packing", None)) and bool(kernels.candidates(site, target))


def _points(artifact: Artifact, given: Sequence[Mapping[str, int]]) -> list[Mapping[str, int]]:
    """Without any, those of the reference's calls."""
    signature = artifact.manifest.program.signature
    known = [
        sizes.solve([(spec.shape, stored.shape) for spec, stored in zip(signature.inputs, case.inputs, strict=True)])  # type: ignore[misc]
        for case in artifact.manifest.cases
    ]
    symbols = {symbol.name: symbol for symbol in signature.symbols}
    for name, value in (item for point in given for item in point.items()):
        if name not in symbols:
            raise InputError(f"{artifact} has no dynamic size {name!r}. It has: {', '.join(symbols) or 'none'}.")
        if not isinstance(value, int) or not symbols[name].least <= value <= (symbols[name].most or value):
            raise InputError(f"{name} is in {symbols[name].least}..{symbols[name].most or ''}, so not {value!r}.")
    return [{**known[0], **point} for point in given] or [*known]


def _sites(module: Module, points: Sequence[Mapping[str, int]]) -> list[tuple[sites.Site, list[dict[str, int]]]]:
    """Each with its sizes at the points in its band. One whose sizes are not products of the inputs' is left out."""
    found: dict[str, tuple[sites.Site, list[dict[str, int]]]] = {}
    for encoded, formulas in json.loads(module.kernel_sites):
        names = {name for formula in formulas.values() for name in formula.split("*") if not name.isdigit()}
        if names <= points[0].keys():
            site, calls = found.setdefault(json.dumps(encoded), (sites.decode(encoded), []))
            for point in points:
                call = {name: sizes.evaluate(formula, point) for name, formula in formulas.items()}
                calls += [call] if call not in calls and sites.serves(site, call) else []
    return [(site, calls) for site, calls in found.values() if calls]
