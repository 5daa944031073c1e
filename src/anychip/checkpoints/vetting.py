"""Refuse weights that are of another model than the one that a file was compiled from."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from anychip.artifact.artifact import Artifact
from anychip.checkpoints import configs, extra_state, unexpected_keys
from anychip.checkpoints.reading import Checkpoint, Readers, folder_of, read_settings
from anychip.errors import WeightsError


def check_folder(artifact: Artifact, checkpoint: Checkpoint) -> None:
    """Refuse weights whose config or other files are of another model."""
    if (folder := folder_of(checkpoint)) is None:
        return
    is_whole = not isinstance(checkpoint, Mapping) and Path(checkpoint).is_dir()
    if is_whole and ((folder / "adapter_config.json").exists() or any(folder.glob("adapter_model.*"))):
        raise WeightsError(f"{folder} has an adapter, which would be left out. {unexpected_keys.ADAPTER_ADVICE}")
    config = read_settings(folder / "config.json")
    if any(config.get(name) for name in configs.QUANTIZED) or (folder / configs.MODELOPT).exists():
        raise WeightsError(f"{folder} is quantized, and weights= takes a float checkpoint. Compile that folder.")
    if not config or not (known := artifact.manifest.metadata.provenance) or not known.config:
        return
    found = configs.differences(known.config, config)
    if configs.other_head(known.architecture, config.get("architectures")):
        found.insert(0, f"architectures is {config['architectures']}, and was {known.architecture}")
    if found:
        raise WeightsError(
            f"The config of {folder} is not the one that {artifact} was compiled with: {'; '.join(found[:4])}."
            " Compile that folder."
        )


def check_tensors(artifact: Artifact, checkpoint: Checkpoint, readers: Readers) -> None:
    """Refuse a checkpoint with tensors that matter and that the program does not read."""
    known = artifact.manifest.metadata.provenance
    sources = [each for method in artifact.methods for each in method.program.sources.values()]
    states = set(filter(extra_state.is_extra_state, readers))
    for name in sorted(states):
        state = checkpoint[name] if isinstance(checkpoint, Mapping) else readers[name]()
        if extra_state.digest(state) != (known.extra_state.get(name, "") if known else ""):
            raise WeightsError(
                f"{name} is not known to be the extra state that {artifact} was compiled with, and that is part of its"
                " code. Load the weights into the module, and compile that."
            )
    read = {name for source in sources if not source.constant for name in source.names}
    fixed = {
        name: partial(artifact.constant, method, first)
        for method in artifact.methods
        for first, source in method.program.sources.items()
        if source.constant
        for name in source.names
    }
    extra = readers.keys() - read - states
    extra -= {name for name in extra & fixed.keys() if _is_compiled_in(fixed[name](), readers[name]())}
    if known is None:
        found = unexpected_keys.attached(extra, lambda name: readers[name](), read)
    else:
        # A module may have merged its own adapter as it was compiled, and a checkpoint does not say if it has.
        extra -= {name for name in known.unread if not unexpected_keys.is_adapter(name)}
        prefixed = known.family is not None and any(name.startswith(f"{known.family.prefix}.") for name in readers)
        found = unexpected_keys.consequential(extra, lambda name: readers[name](), read, known.family, prefixed)
    if found:
        advice = "Compile the model that they are of, or leave them out if it does not use them."
        raise WeightsError(f"The weights have {unexpected_keys.explain(found, advice)}")


def _is_compiled_in(ours: np.ndarray, value: np.ndarray) -> bool:
    """Whether a constant has this value, which may have been saved in 16 bits."""
    return ours.shape == value.shape and np.array_equal(ours.astype(value.dtype), value, equal_nan=True)
