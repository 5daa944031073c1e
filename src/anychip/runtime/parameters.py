"""The weights that a model runs with: the file's own, or made by its recipes from a checkpoint or from seeds."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import iree.runtime as rt

from anychip.artifact import Artifact, vetting
from anychip.artifact.artifact import CONSTANT, WEIGHT
from anychip.artifact.manifest import Module
from anychip.core.dtypes import Array
from anychip.core.program import STORED
from anychip.errors import WeightsError
from anychip.runtime.devices import Device
from anychip.weights import derivations, seeded
from anychip.weights.checkpoints import Checkpoint, source_reader, tensors
from anychip.weights.layouts import PLAIN, Layout


class Weights(ABC):
    @abstractmethod
    def get(self, name: str, layout: Layout = PLAIN) -> Array:
        """Aligned, and never the caller's memory."""

    def index(self, module: Module, device: Device | None = None) -> Any:
        """All that `module` reads, as IREE's `ParameterIndex`. Each weight must fit a buffer of the `device`."""
        index, seen = rt.ParameterIndex(), set[int]()
        for binding in module.bindings:
            weight = self.get(binding.weight, binding.layout)
            if device:
                device.check_size(weight.nbytes, f"The weight {binding.weight}")
            # IREE 3.14 pins a weight for its upload, and crashes on CUDA if two of them have the same memory.
            if device and device.backend != "cpu" and weight.ctypes.data in seen:
                weight = PLAIN.pack(weight)
            seen.add(weight.ctypes.data)
            index.add_buffer(binding.key, derivations.as_bytes(weight))
        return index


class SeededWeights(Weights):
    """For checking code without the user's weights. The repeats of a layer share their memory."""

    def __init__(self, artifact: Artifact):
        self._recipes, self._made = artifact.manifest.program.weights, dict[object, Array]()
        self._seeded = seeded.Weights(artifact.manifest.program, partial(_source, artifact, None))

    def get(self, name: str, layout: Layout = PLAIN) -> Array:
        if (key := (self._seeded.identity(self._recipes[name]), layout)) not in self._made:
            self._made[key] = layout.pack(self._seeded(self._recipes[name]))
        return self._made[key]


class Parameters(Weights):
    def __init__(self, artifact: Artifact, checkpoint: Checkpoint | None = None, verify: bool = True, vet: bool = True):
        """`vet=False` is for a checkpoint that is already known to be of the file's model."""
        self._artifact, self._program, self._verify = artifact, artifact.manifest.program, verify
        self._read_checkpoint = None
        if checkpoint is not None:
            for recipe in self._program.weights.values():
                if recipe.step == STORED:
                    raise derivations.unrepeatable(recipe)
            needed = [source for source in self._program.sources.values() if not source.constant]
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
        self._make = derivations.Maker(partial(_source, artifact, self._read_checkpoint))

    def get(self, name: str, layout: Layout = PLAIN) -> Array:
        """It is the file's own section where that has this layout."""
        recipe = self._program.weights[name]
        if self._read_checkpoint or self._program.is_constant(name):
            return layout.pack(self._make(recipe))
        stored = self._artifact.manifest.layouts.get(name, PLAIN)
        data = self._artifact.tensor(WEIGHT + name, recipe.dtype, stored.shape(recipe.shape), self._verify)
        return data if layout == stored else layout.pack(stored.unpack(data, recipe.shape))

    def fingerprint(self) -> str | None:
        if self._read_checkpoint is None:
            return self._artifact.manifest.fingerprint
        weights = self._program.weights.values()
        return derivations.fingerprint(derivations.checksum(self._make(recipe)) for recipe in weights)


def _source(artifact: Artifact, read_checkpoint: Callable[[str], Array] | None, name: str) -> Array:
    source = artifact.manifest.program.sources[name]
    if source.constant or read_checkpoint is None:
        return artifact.tensor(CONSTANT + name, source.dtype, source.shape)
    return read_checkpoint(name)
