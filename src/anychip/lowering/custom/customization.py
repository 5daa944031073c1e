"""The section in which a file keeps its tuning and its users' kernels, so that its program can be lowered alike."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct, field

from anychip import kernels
from anychip.artifact import Artifact
from anychip.artifact.storage import container
from anychip.core.records import replace
from anychip.core.target import Target
from anychip.kernels.tuning_table import TuningRecord, TuningTable
from anychip.lowering.custom.user_kernels import CompiledKernel
from anychip.support import codec

SECTION = "customization/json"


class Customization(Struct, frozen=True):
    """The section's schema. A field may be added, with a default."""

    tuning: tuple[TuningRecord, ...] = field(name="tuning", default=())
    kernels: dict[str, CompiledKernel] = field(name="kernels", default_factory=dict)

    @staticmethod
    def of(artifact: Artifact) -> "Customization":
        if SECTION not in artifact.sections:
            return Customization()
        try:
            return msgspec.convert(codec.parse(artifact.text(SECTION).encode()), Customization)
        except ValueError as error:
            raise container.damaged(artifact, f"{SECTION} is malformed: {error}") from error

    def table(self, targets: Sequence[Target]) -> TuningTable:
        """The tuning for today's kernels, of any version: a rebuild keeps a configuration while it exists."""
        return TuningTable(
            replace(record, version=kernels.version(site, target)) if (site := record.site) else record
            for target in targets
            for record in self.tuning
            if record.target == target.name
        )
