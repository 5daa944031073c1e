"""A compiled model, in memory or in its file."""

import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from anychip.artifact import container, residency
from anychip.artifact.container import Section
from anychip.artifact.manifest import Manifest, Module
from anychip.core.dtypes import NUMPY, Array
from anychip.core.program import STORED, Program
from anychip.errors import ArtifactError
from anychip.support import codec
from anychip.support.overwrites import Location, check_kind, is_same_file
from anychip.support.progress import log
from anychip.weights.derivations import checksum

# Sections are named "<kind>/<name>".
PROGRAM, MODULE, CONSTANT, REFERENCE = "program/mlir", "module/", "constant/", "reference/"
WEIGHT, TOKENIZER, STEP = container.WEIGHT, "tokenizer/json", "step/"
_LONGEST_TEXT = 1 << 30


@dataclass(frozen=True, eq=False, repr=False)
class Artifact:
    """What `anychip.compile` returns and `anychip.load` takes."""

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
        with residency.bounded(self.sections.values()):
            container.write(Path(path), self.manifest, saved.sections.items())

    def _protect_weights(self, path: Location) -> None:
        """A file loses its weights only to an artifact that got them elsewhere, and only if they can be made again."""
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
        return any(recipe.step == STORED for recipe in self.manifest.program.weights.values())

    def without_weights(self) -> "Artifact":
        kept = {name: section for name, section in self.sections.items() if not name.startswith(WEIGHT)}
        return Artifact(self.manifest, kept, origin=self.origin)

    def step(self) -> "Artifact":
        """The program for one step of generation and its code, as an artifact that shares this one's weights."""
        if (generation := self.manifest.generation) is None:
            reason = self.manifest.cannot_generate or "it was compiled by an earlier release. Compile the model again"
            raise ArtifactError(f"{self} cannot generate: {reason}.")
        sections = {
            name.removeprefix(STEP): part for name, part in self.sections.items() if name.startswith((STEP, WEIGHT))
        }
        return Artifact(replace(generation.step, layouts=self.manifest.layouts), sections, self.path)

    @property
    def targets(self) -> list[str]:
        return [module.target for module in self.manifest.modules]

    def module(self, target: str) -> Module:
        return next(module for module in self.manifest.modules if module.target == target)

    @property
    def has_weights(self) -> bool:
        """Whether it runs without `weights=`."""
        program = self.manifest.program
        return all(program.is_constant(name) or WEIGHT + name in self.sections for name in program.weights)

    @property
    def identity(self) -> str:
        """The same for two artifacts with the same code and reference, with or without their weights."""
        others = [section.checksum for name, section in self.sections.items() if not name.startswith(WEIGHT)]
        return checksum(codec.encode([self.manifest.fingerprint, others]))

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
        with residency.bounded(self.sections.values()):
            for name in self.sections:
                self.read(name)

    def text(self, name: str) -> str:
        """A section that is compressed with zlib."""
        stream = zlib.decompressobj()
        try:
            text = stream.decompress(self.read(name).data, _LONGEST_TEXT).decode()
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

    def program(self) -> Program:
        return replace(self.manifest.program, mlir=self.text(PROGRAM))

    def __str__(self) -> str:
        return str(self.path or f"the artifact of {self.manifest.name}")

    def __repr__(self) -> str:
        return f"<anychip.Artifact {self.manifest.name} for {', '.join(self.targets)}>"
