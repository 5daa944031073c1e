"""Decide which code runs on which device of this machine."""

import re
from collections.abc import Iterable

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.comparison.launcher import Launcher
from anychip.comparison.results import Run
from anychip.errors import DeviceError
from anychip.targets import backend_names, devices
from anychip.targets.registry import NAME, by_priority, is_installed


def requested(names: str | Iterable[str] | None) -> list[str] | None:
    """The names of the devices to run on. `None` stands for every usable device, and the empty list for none."""
    if names is None:
        return None
    written = ",".join([names] if isinstance(names, str) else map(str, names))
    parts = [part.strip().lower() for part in written.split(",") if part.strip()]
    return None if parts in (["all"], ["auto"]) else [] if parts == ["none"] else parts


def plan(
    artifact: Artifact, entry: Entry, names: list[str] | None, launcher: Launcher
) -> tuple[list[Run], dict[str, str]]:
    """The runs, and for each target that has none, the reason. Raises `DeviceError` if one of `names` is unusable."""
    modules = entry.modules
    backends = by_priority({module.backend for module in modules})[::-1]
    runs: dict[tuple[str, str], Run] = {}
    unusable = {}
    for name in backends if names is None else names:
        try:
            runs |= {(run.device, run.target): run for run in launcher.survey(entry, *_parse(artifact, entry, name))}
        except DeviceError as error:
            if names is not None:
                raise
            lines = str(error).splitlines()
            unusable[name] = " ".join(lines[1:] or lines).removeprefix(f"{name}: ")
    reasons = {}
    for module in modules:
        chosen = [run.target for run in runs.values() if run.target.partition(":")[0] == module.backend]
        if names is not None:
            reasons[module.target] = "It was not asked for."
        elif module.target not in chosen:
            passed_over = f"This machine uses {', '.join(dict.fromkeys(chosen))}. Try --devices {module.target}."
            reasons[module.target] = unusable.get(module.backend, passed_over)
    return list(runs.values()), reasons


def _parse(artifact: Artifact, entry: Entry, name: str) -> tuple[str, str | None]:
    """A device, and the target if `name` is one."""
    backend = name.partition(":")[0]
    if name in entry.targets and name != backend:
        return backend, name
    built = any(module.backend == backend for module in entry.modules)
    if not (built or is_installed(backend)) or not re.fullmatch(rf"{NAME}(:\d+)?", name):
        raise DeviceError(
            f"There is no device {name!r}. Use one of {', '.join(backend_names())}, as in cuda:1, or one of this"
            f" file's targets: {', '.join(entry.targets)}."
        )
    if not built:
        devices.candidates(artifact, entry, name)  # raises, with the way out, before it touches a driver
    return name, None
