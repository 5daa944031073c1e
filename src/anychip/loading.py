"""`anychip.load`: open a file, rebuild code that is out of date, and start it on a device."""

import os
from importlib.util import find_spec

from anychip.artifact import Artifact
from anychip.checkpoints.adoption import adopted
from anychip.checkpoints.reading import Checkpoint
from anychip.core.records import replace
from anychip.errors import ArtifactError, CompileError
from anychip.runtime import devices, model
from anychip.runtime.executor import stale
from anychip.support.progress import log
from anychip.targets import TARGETS


def load(
    source: str | os.PathLike[str] | Artifact,
    device: str = "auto",
    weights: Checkpoint | None = None,
    threads: int | None = None,
    *,
    check: bool = True,
    verify_weights: bool = True,
) -> model.Model:
    """Load a compiled model on `device`: "auto", "cpu", "cuda", "cuda:1", "rocm", "vulkan" or "metal".

    `weights` replaces the file's own: a safetensors file, a model folder, or a mapping such as a `state_dict()`.
    `check=False` skips the replay of the reference on a device that has not been checked yet, and
    `verify_weights=False` skips the weights' checksums.
    """
    return model.start(adopted(opened(source), weights), device, weights, threads, check, verify_weights)


def opened(source: str | os.PathLike[str] | Artifact) -> Artifact:
    """With code that the installed IREE runs, for the devices here, if the compiler is there. No file is changed."""
    artifact = Artifact.open(source)
    known = [module for module in stale(artifact) if module.target in TARGETS]
    usable = [module for module in known if any(device.runs(module) for device in devices.usable(module.backend))]
    if not usable or find_spec("iree.compiler") is None:
        return artifact
    from anychip.compiler import rebuild

    built, name = f"{artifact} was built with IREE {usable[0].iree}", artifact.path or "FILE"
    log.warning("%s, so its code is being built again. To keep that, run `anychip compile %s -o FILE`.", built, name)
    try:
        return replace(rebuild(artifact, usable), path=artifact.path)
    except CompileError as error:
        raise ArtifactError(f"{built}, and its code cannot be built again. {error}") from error
