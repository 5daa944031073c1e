"""The weights that a model runs with: the file's own, or made by its recipes from a checkpoint or from seeds."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from anychip.artifact import Artifact
from anychip.artifact.artifact import WEIGHT
from anychip.artifact.manifest import Entry, Module
from anychip.checkpoints import vetting
from anychip.checkpoints.reading import Checkpoint, source_reader, tensors
from anychip.core.dtypes import Array
from anychip.core.program import STORED
from anychip.errors import WeightsError
from anychip.runtime.device import Device
from anychip.support import checksums
from anychip.weights import derivations, seeded
from anychip.weights.layouts import PLAIN, Layout


class Weights(ABC):
    @abstractmethod
    def get(self, entry: Entry, name: str, layout: Layout = PLAIN) -> Array:
        """Aligned, and never the caller's memory."""

    def bound(self, entry: Entry, module: Module, device: Device | None = None) -> dict[str, Array]:
        """All that `module` reads, by its bindings' keys. Each weight must fit a buffer of the `device`."""
        weights = {}
        for binding in module.bindings:
            weights[binding.key] = weight = self.get(entry, binding.weight, binding.layout)
            if device:
                device.check_size(weight.nbytes, f"The weight {binding.weight}")
        return weights


class SeededWeights(Weights):
    """For checking code without the user's weights. The repeats of a layer share their memory."""

    def __init__(self, artifact: Artifact):
        self._made: dict[object, Array] = {}
        self._seeded = {
            name: seeded.Weights(entry.program, partial(artifact.constant, entry))
            for name, entry in artifact.entries.items()
        }

    def get(self, entry: Entry, name: str, layout: Layout = PLAIN) -> Array:
        make, derivation = self._seeded[entry.name], entry.program.weights[name]
        if (key := (entry.name, make.identity(derivation), layout)) not in self._made:
            self._made[key] = layout.pack(make(derivation))
        return self._made[key]


class Parameters(Weights):
    def __init__(self, artifact: Artifact, checkpoint: Checkpoint | None = None, verify: bool = True, vet: bool = True):
        """`vet=False` is for a checkpoint that is already known to be of the file's model."""
        self._artifact, self._verify = artifact, verify
        self._read_checkpoint = None
        if checkpoint is not None:
            for recipe in artifact.weights.values():
                if recipe.step == STORED:
                    raise derivations.unrepeatable(recipe)
            sources = (source for method in artifact.methods for source in method.program.sources.values())
            needed = list(dict.fromkeys(source for source in sources if not source.constant))
            if vet:
                vetting.check_folder(artifact, checkpoint)
            readers = tensors(checkpoint)
            self._read_checkpoint = source_reader(readers, needed)
            if vet:
                vetting.check_tensors(artifact, checkpoint, readers)
        elif not artifact.has_weights:
            raise WeightsError(
                f"{artifact} holds no weights. Give them with weights= (--weights): a safetensors file, a model folder,"
                " or a state_dict()."
            )
        self._makers = {
            name: derivations.Maker(partial(_source, artifact, entry, self._read_checkpoint))
            for name, entry in artifact.entries.items()
        }

    def get(self, entry: Entry, name: str, layout: Layout = PLAIN) -> Array:
        """It is the file's own section where that has this layout."""
        recipe = entry.program.weights[name]
        if self._read_checkpoint or entry.program.is_constant(name):
            return layout.pack(self._makers[entry.name](recipe))
        stored = self._artifact.manifest.layouts.get(name, PLAIN)
        data = self._artifact.tensor(WEIGHT + name, recipe.dtype, stored.shape(recipe.shape), self._verify)
        return data if layout == stored else layout.pack(stored.unpack(data, recipe.shape))

    def stored(self, name: str) -> Array:
        """One of the file's weights, as the file would store it."""
        entry = next(
            entry
            for entry in self._artifact.entries.values()
            if name in entry.program.weights and not entry.program.is_constant(name)
        )
        return self.get(entry, name, self._artifact.manifest.layouts.get(name, PLAIN))

    def fingerprint(self, entry: Entry) -> str | None:
        if self._read_checkpoint is None:
            return entry.fingerprint
        made = map(self._makers[entry.name], entry.program.weights.values())
        return checksums.fingerprint(map(checksums.checksum, made))


def _source(artifact: Artifact, entry: Entry, read_checkpoint: Callable[[str], Array] | None, name: str) -> Array:
    if entry.program.sources[name].constant or read_checkpoint is None:
        return artifact.constant(entry, name)
    return read_checkpoint(name)
