"""Traced code: a second module for a target, which also returns the value that leaves each PyTorch module.

A file may carry it beside its ordinary code, so that a machine with no compiler can locate a fault.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from anychip.artifact import container, migrations
from anychip.artifact.artifact import MODULE, Artifact
from anychip.artifact.container import Section
from anychip.artifact.manifest import Module
from anychip.core.program import Origin, Signature, TensorSpec
from anychip.core.records import replace
from anychip.support import codec

TRACED, _TABLE = "traced/", "traced-table"


@dataclass(frozen=True)
class Site:
    """The `number`th of the `Module.sites` that are in `module`."""

    module: str
    number: int


@dataclass(frozen=True)
class Probe:
    """One value that traced code returns. `id` is its place in the program, so it is the same on every machine."""

    id: str
    op: str
    origin: Origin
    dtype: str
    feeds: tuple[str, ...] = ()  # the nearest probes that it is computed from
    sites: tuple[Site, ...] = ()  # the heavy ops between those and this one


@dataclass(frozen=True)
class Tracing:
    probes: tuple[Probe, ...] = ()
    modules: tuple[Module, ...] = ()

    @staticmethod
    def of(artifact: Artifact) -> "Tracing":
        if _TABLE not in artifact.sections:
            return Tracing()
        try:
            table = codec.parse(artifact.read(_TABLE).tobytes())
            return codec.convert(Tracing, table | {"modules": list(map(migrations.module, table["modules"]))})
        except (ValueError, TypeError, KeyError) as error:
            raise container.damaged(artifact, f"its table of traced code is malformed: {error}") from error

    def module(self, target: str) -> Module | None:
        return next((module for module in self.modules if module.target == target), None)

    def attach(self, artifact: Artifact, code: Mapping[str, bytes]) -> Artifact:
        """`artifact` with this table, and with `code` for the targets that it names anew."""
        kept = {TRACED + module.target for module in self.modules}
        sections = {name: s for name, s in artifact.sections.items() if name in kept or not name.startswith(TRACED)}
        sections |= {TRACED + target: Section.of(data) for target, data in code.items()}
        return replace(artifact, sections=sections | {_TABLE: Section.of(codec.encode(self))})

    def runnable(self, artifact: Artifact) -> Artifact:
        """`artifact` with the traced code as its only code."""
        main = artifact.main
        program = replace(main.program, signature=with_probes(main.signature, self.probes))
        code = {MODULE + module.target: Section.of(artifact.read(TRACED + module.target)) for module in self.modules}
        return artifact.with_entry(replace(main, program=program, modules=self.modules), code)


def with_probes(signature: Signature, probes: tuple[Probe, ...]) -> Signature:
    """The probes follow the outputs. Nothing reads their shapes."""
    return replace(signature, outputs=(*signature.outputs, *(TensorSpec(p.id, p.dtype, ()) for p in probes)))
