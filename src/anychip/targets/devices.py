"""Find the devices of this machine, and choose one for an entry."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry, Module
from anychip.core.records import replace
from anychip.errors import AnychipError, DeviceError, MismatchError
from anychip.runtime.device import Device
from anychip.support.progress import log
from anychip.targets import HOST, registry
from anychip.targets.backend import Backend

T = TypeVar("T")


@functools.cache
def find(backend: str) -> tuple[Device, ...] | str:
    """The backend's devices, or why it has none."""
    try:
        owner = registry.backend(backend)
        return tuple(replace(device, toolchain=owner.toolchain) for device in owner.discover()) or "It has no device."
    except AnychipError as error:
        return str(error)
    except Exception as error:  # a plug-in may fail in any way, and the others must still work
        log.debug("Cannot find the devices of %s", backend, exc_info=True)
        return f"Looking for its devices failed with {registry.summary(error)}."


def usable(backend: str) -> tuple[Device, ...]:
    return () if isinstance(found := find(backend), str) else found


def _nth(backend: str, ordinal: int) -> Device:
    if isinstance(found := find(backend), str):
        raise DeviceError(found)
    return found[ordinal]


def host() -> Device:
    """This machine's processor."""
    return _nth(HOST, 0)


def torch_backend(device_type: str) -> Backend | None:
    """The backend whose devices are PyTorch's of that type. PyTorch has been imported."""
    hip = bool(sys.modules["torch"].version.hip)
    return next((each for each in registry.backends() if each.serves_torch(device_type, hip)), None)


def of_torch(device_type: str, ordinal: int) -> Device:
    if (owner := torch_backend(device_type)) is None:
        raise DeviceError(f"No backend runs PyTorch's {device_type} tensors.")
    return _nth(owner.name, ordinal)


def stale(artifact: Artifact) -> list[Module]:
    """The modules that were built for another release of an installed backend's toolchain, traced code aside."""
    modules = (module for entry in artifact.entries.values() if entry.kind != "traced" for module in entry.modules)
    return [each for each in modules if _toolchain(each.backend) not in (None, each.toolchain)]


def _toolchain(backend: str) -> str | None:
    try:
        return registry.backend(backend).toolchain
    except Exception:  # `find` says what is wrong, if that backend is wanted
        return None


def candidates(artifact: Artifact, entry: Entry, request: str) -> list[tuple[Device, Module]]:
    """The devices that match `request` and have what the entry's code needs, best first. Never empty."""
    match = re.fullmatch(rf"({registry.NAME})(?::(\d+))?", str(request).strip().lower())
    built = {module.backend for module in entry.modules}
    if match is None or not (match[1] in ("auto", *built) or registry.is_installed(match[1])):
        names = ", ".join(registry.backend_names())
        raise DeviceError(f"There is no device {request!r}. Use auto, or one of {names}, as in cuda:1.")
    unbuilt = [
        f"{entry.name} could not be built for {target}: {reason}"
        for target, reason in entry.unbuilt.items()
        if match[1] in ("auto", target.partition(":")[0])
    ]
    if match[1] not in ("auto", *built) and unbuilt:
        raise DeviceError("\n".join([*unbuilt, f"{artifact} has it for {', '.join(entry.targets)}."]))
    if match[1] not in ("auto", *built):
        raise DeviceError(
            f"{artifact} has code for {', '.join(entry.targets)}, but none for {match[1]}."
            f" Add it with `anychip compile {artifact.path or 'FILE'} -t {match[1]} -o FILE`."
        )
    backends = registry.by_priority(built) if match[1] == "auto" else [match[1]]
    verdicts = [verdict for backend in backends for verdict in _consider(entry, backend, match[2])]
    usable = [verdict for verdict in verdicts if not isinstance(verdict, str)]
    if not usable:
        raise DeviceError(f"No device here can run {artifact}.\n" + "\n".join(map(str, [*verdicts, *unbuilt])))
    return sorted(usable, key=lambda pair: pair[0].emulated)


def first_that_works(options: list[tuple[Device, Module]], request: str, start: Callable[[Device, Module], T]) -> T:
    """Start on the first device that works. Only "auto" goes on to the next of the `candidates`."""
    *others, last = options if str(request).strip().lower() == "auto" else options[:1]
    for option in others:
        try:
            return start(*option)
        except (DeviceError, MismatchError) as error:
            log.warning("Passing over %s. %s", option[0].name, error)
    return start(*last)


def _consider(entry: Entry, backend: str, ordinal: str | None) -> Iterator[tuple[Device, Module] | str]:
    devices = find(backend)
    if isinstance(devices, str):
        yield f"{backend}: {devices}"
        return
    if ordinal is not None and int(ordinal) >= len(devices):
        yield f"{backend}:{ordinal}: there is only {', '.join(map(str, devices))}."
    for device in devices if ordinal is None else devices[int(ordinal) :][:1]:
        if module := device.best_module(entry):
            yield device, module
            continue
        modules = [module for module in entry.modules if module.backend == backend]
        needs = "; ".join(f"{m.target} needs {', '.join(sorted({*m.requires} - device.features))}" for m in modules)
        yield f"{device}: {needs}. Add a target for this device with `anychip compile FILE -t TARGET`."


def check_threads(threads: object) -> None:
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= 64):
        raise DeviceError(f"threads must be a whole number from 1 to 64, not {threads!r}.")
