"""The weight store: the file's own weights, or those that its derivations make from a checkpoint or from seeds."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial

from anychip.artifact import Artifact
from anychip.artifact.artifact import WEIGHT, baked_section
from anychip.artifact.manifest import Entry, Module
from anychip.checkpoints import experts, vetting
from anychip.checkpoints.reading import Checkpoint, source_reader, tensors
from anychip.core.dtypes import Array
from anychip.core.program import STORED
from anychip.errors import WeightsError
from anychip.runtime.device import Device
from anychip.support import checksums
from anychip.weights import derivations, seeded
from anychip.weights.layouts import PLAIN, Layout

BAKED = "anychip:baked"  # among a module's weights, the bytes of `BuiltModule.baked`

# The weight store. Whoever asks for a weight that some loaded module has gets that very array, and a device then gives
# it the buffer that it has for that array. A key says what the contents are.
_in_use: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


class Weights(ABC):
    """A source of the weights that modules read."""

    @abstractmethod
    def get(self, entry: Entry, name: str, layout: Layout = PLAIN) -> Array:
        """One weight, aligned, and never the caller's memory."""

    def shared(self, entry: Entry, name: str, layout: Layout) -> Array:
        """As `get`, but the same array for as long as any entry of any model holds it."""
        return self.get(entry, name, layout)

    def bound(self, entry: Entry, module: Module, device: Device | None = None) -> dict[str, Array]:
        """All that `module` reads, by its bindings' keys. Each weight must fit a buffer of the `device`."""
        weights = {}
        for binding in module.bindings:
            weights[binding.key] = weight = self.shared(entry, binding.weight, binding.layout)
            if device:
                device.check_size(weight.nbytes, f"The weight {binding.weight}")
        return weights


class SeededWeights(Weights):
    """Seeded weights, for checking code without the user's weights. The repeats of a layer share their memory."""

    def __init__(self, artifact: Artifact):
        self._made: dict[object, Array] = {}
        self._seeded = {
            name: seeded.Weights(entry.program, partial(artifact.constant, entry))
            for name, entry in artifact.entries.items()
        }

    def get(self, entry: Entry, name: str, layout: Layout = PLAIN) -> Array:
        make, derivation = self._seeded[entry.name], entry.program.weights[name]
        owner = entry.name if entry.program.reads_constants(name) else None
        if (key := (owner, make.identity(derivation), layout)) not in self._made:
            self._made[key] = layout.pack(make(derivation))
        return self._made[key]


class WeightStore(Weights):
    """A model's real weights, from its file or from a checkpoint."""

    def __init__(self, artifact: Artifact, checkpoint: Checkpoint | None = None, verify: bool = True, vet: bool = True):
        """`vet=False` is for a checkpoint that is already known to be of the file's model."""
        self._artifact, self._verify = artifact, verify
        self._read_checkpoint = None
        self._checksums: dict[tuple[str | None, str], str] = {}  # of the weights that have been made
        self._verified: set[str] = set()
        self._rounded: dict[str, Array] = {}  # for a fingerprint, and kept until they are bound
        if checkpoint is not None:
            for derivation in artifact.weights.values():
                if derivation.transform == STORED:
                    raise derivations.unrepeatable(derivation)
            sources = (source for method in artifact.methods for source in method.program.sources.values())
            needed = list(dict.fromkeys(source for source in sources if not source.constant))
            if vet:
                vetting.check_folder(artifact, checkpoint)
            readers = experts.merged(tensors(checkpoint), needed)
            self._read_checkpoint = source_reader(readers, needed)
            if vet:
                vetting.check_tensors(artifact, checkpoint, readers)
        elif not artifact.has_weights:
            raise WeightsError(
                f"{artifact} holds no weights. Give them with weights= (--weights): a safetensors file, a model folder,"
                " or a state_dict()."
            )
        self._makers = {
            name: derivations.WeightBuilder(partial(_source, artifact, entry, self._read_checkpoint))
            for name, entry in artifact.entries.items()
        }

    def get(self, entry: Entry, name: str, layout: Layout = PLAIN) -> Array:
        """One weight. It is the file's own section where that has this layout."""
        if self._is_made(entry, name):
            return layout.pack(self._makers[entry.name](entry.program.weights[name]))
        return self._in_layout(entry, name, self._section(entry, name), layout)

    def shared(self, entry: Entry, name: str, layout: Layout) -> Array:
        derivation = entry.program.weights[name]
        kind = name, derivation.dtype, derivation.shape, layout
        if self._is_made(entry, name):
            made = functools.cache(partial(self._take, entry, name))
            key = kind, self._checksum(entry, name, made)
            return found if (found := _in_use.get(key)) is not None else _in_use.setdefault(key, layout.pack(made()))
        data = None if name in self._verified else self._section(entry, name)
        section, stored = self._artifact.sections[WEIGHT + name], self._artifact.manifest.layouts.get(name, PLAIN)
        keys = [(kind, stored, section), (kind, stored, section.checksum)]  # only verified bytes go by their checksum
        found = next((array for key in keys if (array := _in_use.get(key)) is not None), None)
        if found is None:
            found = self._in_layout(entry, name, self._section(entry, name) if data is None else data, layout)
        _in_use.update(dict.fromkeys(keys if self._verify else keys[:1], found))
        return found

    def bound(self, entry: Entry, module: Module, device: Device | None = None) -> dict[str, Array]:
        weights, section = super().bound(entry, module, device), baked_section(entry, module.target)
        self._rounded.clear()
        if self._read_checkpoint is None and section in self._artifact.sections:
            weights[BAKED] = self._artifact.read(section)
        return weights

    def _take(self, entry: Entry, name: str) -> Array:
        kept = None if entry.program.reads_constants(name) else self._rounded.pop(name, None)
        return self._makers[entry.name](entry.program.weights[name]) if kept is None else kept

    def _keep(self, entry: Entry, name: str) -> Array:
        weight = self._take(entry, name)
        if entry.program.weights[name].transform == "quantize" and not entry.program.reads_constants(name):
            self._rounded[name] = weight
        return weight

    def _is_made(self, entry: Entry, name: str) -> bool:
        return self._read_checkpoint is not None or entry.program.is_constant(name)

    def _section(self, entry: Entry, name: str) -> Array:
        derivation, stored = entry.program.weights[name], self._artifact.manifest.layouts.get(name, PLAIN)
        data = self._artifact.tensor(WEIGHT + name, derivation.dtype, stored.shape(derivation.shape), self._verify)
        self._verified.add(name)
        return data

    def _in_layout(self, entry: Entry, name: str, data: Array, layout: Layout) -> Array:
        stored = self._artifact.manifest.layouts.get(name, PLAIN)
        return data if layout == stored else layout.pack(stored.unpack(data, entry.program.weights[name].shape))

    def _checksum(self, entry: Entry, name: str, make: Callable[[], Array]) -> str:
        key = entry.name if entry.program.reads_constants(name) else None, name
        if key not in self._checksums:
            self._checksums[key] = checksums.checksum(make())
        return self._checksums[key]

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
        names = entry.program.weights
        return checksums.fingerprint(self._checksum(entry, name, partial(self._keep, entry, name)) for name in names)


def _source(artifact: Artifact, entry: Entry, read_checkpoint: Callable[[str], Array] | None, name: str) -> Array:
    if entry.program.sources[name].constant or read_checkpoint is None:
        return artifact.constant(entry, name)
    return read_checkpoint(name)
