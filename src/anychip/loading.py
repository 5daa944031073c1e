"""`anychip.load`: open a file, rebuild code that is out of date, and start it on a device."""

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from numbers import Integral

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry, Module
from anychip.checkpoints.adapters import read_all
from anychip.checkpoints.folder_settings import adopted
from anychip.checkpoints.reading import Checkpoint
from anychip.core.records import replace
from anychip.errors import ArtifactError, CompileError, DeviceError, InputError
from anychip.runtime.checking import verification
from anychip.runtime.device import Device
from anychip.runtime.executor import Executor, again_if_lost
from anychip.runtime.method import Method
from anychip.runtime.model import Model
from anychip.runtime.state_store import StateStore
from anychip.runtime.stepper import Stepper, encoder_code
from anychip.runtime.weight_store import WeightStore
from anychip.support.progress import log
from anychip.targets import TARGETS, devices


def load(
    source: str | os.PathLike[str] | Artifact,
    device: str | Mapping[str, str] = "auto",
    weights: Checkpoint | None = None,
    threads: int | None = None,
    *,
    check: bool = True,
    verify_weights: bool = True,
    seed: int | None = None,
) -> Model:
    """Load a compiled model on `device`: "auto", "cpu", "cuda", "cuda:1", "rocm", "vulkan" or "metal".

    `device` may also be a dict by method, in which "auto" stands for those that are left out.
    `weights` replaces the file's own: a safetensors file, a model folder, or a mapping such as a `state_dict()`.
    `check=False` skips the run of the reference on a device that has not been checked yet, and
    `verify_weights=False` skips the weights' checksums.
    `seed` gives a model that draws random numbers the same draws on every device. By default each load has its own.
    """
    if seed is not None and not (isinstance(seed, Integral) and 0 <= int(seed) < 2**64):
        raise InputError(f"The seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
    devices.check_threads(threads)
    artifact = adopted(opened(source), weights)
    groups = _placed(artifact, device)
    parameters, methods = WeightStore(artifact, weights, verify_weights), dict[str, Method]()

    def start_on(entries: Sequence[Entry], chosen: Device, _: Module) -> dict[str, Method]:
        pairs = [(entry, module) for entry in entries if (module := chosen.best_module(entry))]
        checks = [verification.begun(artifact, x, chosen, its, parameters, check, devices.host) for x, its in pairs]

        def start() -> list[Executor]:
            with chosen.guard(pairs[0][1].target):
                state = StateStore(pairs, chosen, parameters, threads)
            return [Executor(artifact, entry, chosen, module, parameters, threads, state) for entry, module in pairs]

        started = [Method(each, finish(each)) for each, finish in zip(again_if_lost(start), checks, strict=True)]
        for target, status in dict.fromkeys((method.target, method.status) for method in started):
            log.info("Using %s with the code for %s: %s", chosen, target, status)
        return {method.entry.name: method for method in started}

    for request, entries in groups:
        methods |= devices.first_that_works(
            _candidates(artifact, entries, request), request, partial(start_on, entries)
        )
    model = Model(artifact, [methods[entry.name] for entry in artifact.methods], seed)
    if (generation := artifact.manifest.generation) and generation.encoder:  # others must not keep `weights` alive
        model.load_options = {"weights": weights, "threads": threads, "check": check, "verify_weights": verify_weights}
    return model


def _placed(artifact: Artifact, device: str | Mapping[str, str]) -> list[tuple[str, list[Entry]]]:
    """The methods that are started together, with the device that they ask for. Those that share state always are."""
    names = [entry.name for entry in artifact.methods]
    requests = device if isinstance(device, Mapping) else dict.fromkeys(names, device)
    if unknown := [name for name in requests if name not in names]:
        raise DeviceError(f"A device is given for {unknown[0]!r}, but the methods are {', '.join(names)}.")
    sharing: list[list[Entry]] = []
    for entry in artifact.methods:
        state = set(entry.signature.state)
        linked = [group for group in sharing if any(state.intersection(other.signature.state) for other in group)]
        sharing = [*(group for group in sharing if group not in linked), [*itertools.chain(*linked), entry]]
    groups = defaultdict[tuple[str, Device], list[Entry]](list)
    for group in sharing:
        request, *others = dict.fromkeys(str(requests[x.name]) for x in group if x.name in requests) or ["auto"]
        if others:
            raise DeviceError(f"{' and '.join(x.name for x in group)} share state, so they must have one device.")
        groups[request, _candidates(artifact, group, request)[0][0]] += group
    return [(request, entries) for (request, _), entries in groups.items()]


def _candidates(artifact: Artifact, entries: Sequence[Entry], request: str) -> list[tuple[Device, Module]]:
    """The devices that have code for all of `entries`, each with the first one's."""
    first, *others = (dict(devices.candidates(artifact, entry, request)) for entry in entries)
    if found := [(device, module) for device, module in first.items() if all(device in its for its in others)]:
        return found
    raise DeviceError(f"{' and '.join(x.name for x in entries)} share state, and no device here has code for them all.")


def load_step(
    artifact: Artifact, device: str, parameters: WeightStore, threads: int | None, check: bool,
    lora_modules: Mapping[str, str | os.PathLike[str]] | None = None,
) -> tuple[Stepper, str]:  # fmt: skip
    """The generation step of an `opened` file on `device`, with those adapters, and how it was checked."""
    devices.check_threads(threads)
    step, adapters = artifact.step(), read_all(artifact, lora_modules)

    def start_on(chosen: Device, module: Module) -> tuple[Stepper, str]:
        start, checks = partial(Stepper, artifact, step, chosen, module, parameters, threads), []
        if (settings := artifact.manifest.generation) and settings.vision:  # the step's reference has no image
            entry, code = encoder_code(artifact, chosen, module)
            checks.append(verification.begun(artifact, entry, chosen, code, parameters, check, devices.host))
        stepper, status = verification.started(artifact, step, chosen, module, parameters, start, check, devices.host)
        statuses = [status, *(finish(stepper.encoder._open()) for finish in checks if stepper.encoder)]
        if adapters:
            stepper.use_adapters(adapters)
        return stepper, min(statuses, key=verification.STATUSES.index)

    return devices.first_that_works(devices.candidates(artifact, step, device), device, start_on)


def opened(source: str | os.PathLike[str] | Artifact) -> Artifact:
    """The artifact, with its stale code built again for the devices here, if the compiler is there.

    No file is changed.
    """
    artifact = Artifact.open(source)
    known = [module for module in devices.stale(artifact) if module.target in TARGETS]
    usable = [module for module in known if any(device.runs(module) for device in devices.usable(module.backend))]
    if not usable or find_spec("iree.compiler") is None:
        return artifact
    from anychip.compiler import rebuild

    built, name = f"{artifact} was built with {usable[0].toolchain}", artifact.path or "FILE"
    log.warning("%s, so its code is being built again. To keep that, run `anychip compile %s -o FILE`.", built, name)
    try:
        return replace(rebuild(artifact, usable), path=artifact.path)
    except CompileError as error:
        raise ArtifactError(f"{built}, and its code cannot be built again. {error}") from error
