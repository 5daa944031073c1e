"""A compiled model, in memory or in its file."""

import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anychip.artifact.manifest import Entry, Kind, Manifest
from anychip.artifact.storage import container, spilling
from anychip.artifact.storage.container import Section
from anychip.core.dtypes import NUMPY, Array
from anychip.core.methods import FORWARD
from anychip.core.program import STORED, Derivation, Program
from anychip.core.records import replace
from anychip.errors import ArtifactError
from anychip.support import codec
from anychip.support.checksums import checksum
from anychip.support.overwrites import Location, check_kind, is_same_file
from anychip.support.progress import log

# An entry's sections
PROGRAM, MODULE, PLAN, CONSTANT, REFERENCE = "program/mlir", "module/", "plan/", "constant/", "reference/"
WEIGHT, TOKENIZER = container.WEIGHT, "tokenizer/json"  # the file's
_MAX_TEXT_BYTES = 1 << 30


def baked_section(entry: Entry, target: str) -> str:
    """The section for code that holds a copy of the weights. It is named as a weight, and so is left out with them."""
    return WEIGHT + entry.section(MODULE + target)


@dataclass(frozen=True, eq=False, repr=False)
class Artifact:
    """A compiled model: its manifest and its sections. `anychip.compile` returns one, and `anychip.load` takes one."""

    manifest: Manifest
    sections: Mapping[str, Section]
    path: Path | None = None
    origin: Path | None = None  # the file that it was opened from, even if it has been rebuilt since

    @staticmethod
    def open(source: "str | os.PathLike[str] | Artifact") -> "Artifact":
        if isinstance(source, Artifact):
            return source
        if not isinstance(source, str | os.PathLike):
            raise ArtifactError(f"Expected a path or an Artifact, not a {type(source).__name__}.")
        return Artifact(*container.read(Path(source)), Path(source), Path(source).resolve())

    def save(self, path: str | os.PathLike[str], weights: bool = True) -> None:
        """Write the file atomically. `weights=False` leaves out what `state_dict()` holds, and nothing else."""
        if not isinstance(path, str | os.PathLike):
            raise ArtifactError(f"Expected a path to save to, not a {type(path).__name__}.")
        saved = self if weights else self.without_weights()
        check_kind(path, ".anychip")
        if not saved.has_weights:
            self._protect_weights(path)
        if not weights and self._is_calibrated:
            log.warning("%s will not run: its quantized weights cannot be made again from a float checkpoint.", path)
        with spilling.bounded(self.sections.values()):
            container.write(Path(path), self.manifest, saved.sections.items())

    def _protect_weights(self, path: Location) -> None:
        """Refuse to overwrite what may be the only copy of a model's weights.

        A file loses its weights only to an artifact that got them elsewhere, and only if they can be made again.
        """
        try:
            old = Artifact.open(path)
        except ArtifactError:
            return
        in_place = self.origin is not None and is_same_file(self.origin, path)
        if old.size(WEIGHT) and (in_place or not self.has_weights or old._is_calibrated):
            raise ArtifactError(
                f"Cannot write {path} without weights: it may hold the only copy of them."
                " Choose another name, or delete it first."
            )

    @property
    def _is_calibrated(self) -> bool:
        return any(derivation.transform == STORED for derivation in self.weights.values())

    def without_weights(self) -> "Artifact":
        kept = {name: section for name, section in self.sections.items() if not name.startswith(WEIGHT)}
        return Artifact(self.manifest, kept, origin=self.origin)

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self.manifest.entries

    @property
    def main(self) -> Entry:
        """The first method, which is `forward` if the file has that."""
        return next(iter(self.entries.values()))

    @property
    def methods(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.kind == "method"]

    def forward(self) -> Entry:
        """The entry that a call of the model runs."""
        if FORWARD not in self.entries:
            names = ", ".join(method.name for method in self.methods)
            raise ArtifactError(f"{self} has no forward, only {names}. Compile it with forward among its methods.")
        return self.entries[FORWARD]

    def derived(self, method: Entry, kind: Kind) -> Entry | None:
        """The entry of that kind that is made from `method`."""
        return next((entry for entry in self.entries.values() if (entry.kind, entry.of) == (kind, method.name)), None)

    def method_of(self, entry: Entry) -> Entry:
        return entry if entry.of is None else self.entries[entry.of]

    def step(self) -> Entry:
        """The entry that takes one step of generation."""
        if (step := self.derived(self.main, "step")) is None:
            reason = self.manifest.cannot_generate or "it has no generation step. Compile the model again"
            raise ArtifactError(f"{self} cannot generate: {reason}.")
        return step

    def with_manifest(self, **fields: Any) -> "Artifact":
        return replace(self, manifest=replace(self.manifest, **fields))

    def with_metadata(self, **fields: Any) -> "Artifact":
        return self.with_manifest(metadata=replace(self.manifest.metadata, **fields))

    def with_entry(self, entry: Entry, sections: Mapping[str, Section] | None = None) -> "Artifact":
        """A copy with `entry` in place of the one of its name, or else last.

        `sections` are added to the entry's own.
        """
        own = {entry.section(name): section for name, section in (sections or {}).items()}
        changed = self.with_manifest(entries={**self.entries, entry.name: entry})
        return replace(changed, sections={**self.sections, **own})

    def without_entry(self, entry: Entry) -> "Artifact":
        kept = {name: section for name, section in self.sections.items() if not name.startswith(entry.section(""))}
        others = {name: other for name, other in self.entries.items() if name != entry.name}
        return replace(self.with_manifest(entries=others), sections=kept)

    @property
    def targets(self) -> list[str]:
        return self.main.targets

    @property
    def arithmetic(self) -> list[str]:
        """The narrowest types that its methods multiply in."""
        return [kind for method in self.methods for kind in method.program.arithmetic]

    @property
    def state(self) -> dict[str, Entry]:
        """The tensors that calls change, each with a method that has it."""
        return {name: method for method in self.methods for name in method.signature.state}

    @property
    def weights(self) -> dict[str, Derivation]:
        """How each of the file's weights is made from a checkpoint."""
        return {name: each for entry in self.entries.values() for name, each in entry.file_weights.items()}

    @property
    def has_weights(self) -> bool:
        """Whether it runs without `weights=`."""
        return all(WEIGHT + name in self.sections for name in self.weights)

    @property
    def identity(self) -> str:
        """The same for two artifacts with the same code and reference, with or without their weights."""
        others = [section.checksum for name, section in self.sections.items() if not name.startswith(WEIGHT)]
        return checksum(codec.encode([[entry.fingerprint for entry in self.entries.values()], others]))

    def size(self, kind: str = "") -> int:
        return sum(section.size for name, section in self.sections.items() if name.startswith(kind))

    def read(self, name: str, verify: bool = True) -> Array:
        """A section's bytes, which later writes to the file do not change."""
        section = self.sections.get(name)
        if section is None:
            raise container.damaged(self, f"{name} is missing")
        data = section.data
        if verify and checksum(data) != section.checksum:
            raise container.damaged(self, f"{name} fails its checksum")
        return data

    def verify(self) -> None:
        with spilling.bounded(self.sections.values()):
            for name in self.sections:
                self.read(name)

    def text(self, name: str) -> str:
        """A section that is compressed with zlib."""
        stream = zlib.decompressobj()
        try:
            text = stream.decompress(self.read(name).data, _MAX_TEXT_BYTES).decode()
        except (zlib.error, UnicodeError) as error:
            raise container.damaged(self, f"{name} cannot be unpacked: {error}") from error
        if not stream.eof:
            raise container.damaged(self, f"{name} does not end")
        return text

    def tensor(self, name: str, dtype: str, shape: tuple[int, ...], verify: bool = True) -> Array:
        data = self.read(name, verify)
        if dtype not in NUMPY or data.size != math.prod(shape) * NUMPY[dtype].itemsize:
            raise container.damaged(self, f"{name} is not {dtype}{list(shape)}")
        return data.view(NUMPY[dtype]).reshape(shape)

    def program(self, entry: Entry) -> Program:
        """The entry's program, with its MLIR."""
        return replace(entry.program, mlir=self.text(entry.section(PROGRAM)))

    def code(self, entry: Entry, target: str) -> Array:
        return self.read(entry.section(MODULE + target))

    def constant(self, entry: Entry, name: str) -> Array:
        source = entry.program.sources[name]
        return self.tensor(entry.section(CONSTANT + name), source.dtype, source.shape)

    def __str__(self) -> str:
        return str(self.path or f"the artifact of {self.manifest.name}")

    def __repr__(self) -> str:
        return f"<anychip.Artifact {self.manifest.name} for {', '.join(self.targets)}>"
