"""The section in which a file keeps its tuning and its users' kernels, so that its program can be lowered alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from anychip.artifact import Artifact, container
from anychip.kernels.table import Entry, Table, source_hash
from anychip.lowering.user_kernels import CompiledKernel
from anychip.support import codec
from anychip.targets import TARGETS

SECTION = "customization/json"


@dataclass(frozen=True)
class Choice:
    """What a file keeps of an `Entry`."""

    chip: str
    site: dict[str, Any]
    config: str
    reach: tuple[int, ...] = ()

    def entry(self) -> Entry:
        """For today's kernels, whose configurations keep their names."""
        return Entry(self.chip, source_hash(TARGETS[self.chip]), self.site, self.config, reach=list(self.reach) or None)


@dataclass(frozen=True)
class Customization:
    """The section's schema. A field may be added, with a default, but not changed."""

    tuning: tuple[Choice, ...] = ()
    kernels: dict[str, CompiledKernel] = field(default_factory=dict)

    @staticmethod
    def of(artifact: Artifact) -> "Customization":
        if SECTION not in artifact.sections:
            return Customization()
        try:
            return codec.decode(Customization, artifact.text(SECTION).encode())
        except ValueError as error:
            raise container.damaged(artifact, f"{SECTION} is malformed: {error}") from error

    def table(self, chips: Sequence[str]) -> Table:
        return Table(choice.entry() for choice in self.tuning if choice.chip in chips)
