"""`anychip.load`: open a file, rebuild code that is out of date, and start it on a device."""

import os
from functools import partial
from importlib.util import find_spec

from anychip.artifact import Artifact
from anychip.artifact.manifest import Module
from anychip.checkpoints.adoption import adopted
from anychip.checkpoints.reading import Checkpoint
from anychip.core.records import replace
from anychip.errors import ArtifactError, CompileError
from anychip.runtime import verification
from anychip.runtime.device import Device
from anychip.runtime.executor import Executor
from anychip.runtime.model import Model
from anychip.runtime.parameters import Parameters
from anychip.support.progress import log
from anychip.targets import TARGETS, devices


def load(
    source: str | os.PathLike[str] | Artifact,
    device: str = "auto",
    weights: Checkpoint | None = None,
    threads: int | None = None,
    *,
    check: bool = True,
    verify_weights: bool = True,
) -> Model:
    """Load a compiled model on `device`: "auto", "cpu", "cuda", "cuda:1", "rocm", "vulkan" or "metal".

    `weights` replaces the file's own: a safetensors file, a model folder, or a mapping such as a `state_dict()`.
    `check=False` skips the replay of the reference on a device that has not been checked yet, and
    `verify_weights=False` skips the weights' checksums.
    """
    devices.check_threads(threads)
    artifact = adopted(opened(source), weights)
    entry, options = artifact.main, devices.candidates(artifact, artifact.main, device)
    parameters = Parameters(artifact, weights, verify_weights)

    def start_on(chosen: Device, module: Module) -> Model:
        start = partial(Executor, artifact, entry, chosen, module, parameters, threads)
        executor, status = verification.started(artifact, entry, chosen, module, parameters, start, check, devices.host)
        log.info("Using %s with the code for %s: %s", chosen, module.target, status)
        return Model(artifact, executor, status)

    return devices.first_that_works(options, device, start_on)


def opened(source: str | os.PathLike[str] | Artifact) -> Artifact:
    """With its stale code built again for the devices here, if the compiler is there. No file is changed."""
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
