"""The weights of the sentence-transformers modules that follow the pooling, such as Dense.

They are among a file's weights: they are left out with those, and a folder that is given as `weights=` replaces them.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from anychip.artifact.artifact import WEIGHT, Artifact
from anychip.artifact.storage.container import Section
from anychip.checkpoints.reading import tensors
from anychip.core.dtypes import Array
from anychip.core.records import replace
from anychip.errors import WeightsError

FILE = "model.safetensors"  # in each module's folder
_SECTIONS = f"{WEIGHT}pooling/"


def with_weights(artifact: Artifact, number: int, weights: Mapping[str, Array]) -> Artifact:
    """A copy with the weights of the layer of that number. Raises `WeightsError` if they do not fit it."""
    layer = artifact.manifest.metadata.pooling.layers[number]
    if (shapes := {name: array.shape for name, array in weights.items()}) != layer.shapes:
        raise WeightsError(f"The {layer.kind} module {layer.folder} takes {layer.shapes}, but has {shapes!r:.200}.")
    sections = {
        f"{_SECTIONS}{number}/{name}": Section.of(np.asarray(array, np.float32).tobytes())
        for name, array in weights.items()
    }
    return replace(artifact, sections={**artifact.sections, **sections})


def read(path: Path) -> dict[str, Array]:
    return {name: reader() for name, reader in tensors(path).items()}


def adopted(artifact: Artifact, folder: Path) -> Artifact:
    """The file with the folder's weights for those modules. A folder that lists no modules leaves the file's own."""
    if not (folder / "modules.json").exists():
        return artifact
    kept = {name: section for name, section in artifact.sections.items() if not name.startswith(_SECTIONS)}
    artifact = replace(artifact, sections=kept)
    for number, layer in enumerate(artifact.manifest.metadata.pooling.layers):
        if layer.shapes and (path := folder / layer.folder / FILE).exists():
            artifact = with_weights(artifact, number, read(path))
    return artifact


def stored(artifact: Artifact, number: int) -> dict[str, Array]:
    layer, prefix = artifact.manifest.metadata.pooling.layers[number], f"{_SECTIONS}{number}/"
    if any(prefix + name not in artifact.sections for name in layer.shapes):
        raise WeightsError(
            f"The weights lack the {layer.kind} module. As weights=, give a folder that has {layer.folder}/{FILE}."
        )
    return {name: artifact.tensor(prefix + name, "f32", shape) for name, shape in layer.shapes.items()}
