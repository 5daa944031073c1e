"""Traced code: an entry like another, which also returns the value that leaves each PyTorch module.

A file may carry it beside its ordinary code, so that a machine with no compiler can locate a fault. It holds no MLIR,
since it is always built from the program of the entry that it is `of`.
"""

from anychip.artifact.artifact import CONSTANT, MODULE, Artifact
from anychip.artifact.manifest import Entry, Module, Probe
from anychip.artifact.storage.container import Section
from anychip.core.program import Signature, TensorSpec
from anychip.core.records import replace


def with_probes(signature: Signature, probes: tuple[Probe, ...]) -> Signature:
    """The signature of traced code.

    The probes follow the outputs, but precede the new values of donated inputs. Nothing reads their shapes.
    """
    outputs, first = signature.outputs, len(signature.outputs) - signature.donated
    specs = (TensorSpec(probe.id, probe.dtype, ()) for probe in probes)
    return replace(signature, outputs=(*outputs[:first], *specs, *outputs[first:]))


def with_traced(artifact: Artifact, entry: Entry, probes: tuple[Probe, ...], module: Module, code: bytes) -> Artifact:
    """A copy with traced code of `entry` for one more target. Code that has other probes is dropped."""
    traced = artifact.derived(entry, "traced")
    if traced is None or traced.probes != probes:
        artifact = artifact.without_entry(traced) if traced else artifact
        program = replace(entry.program, signature=with_probes(entry.signature, probes))
        traced = Entry(f"{entry.name}-traced", "traced", program, of=entry.name, probes=probes)
    constants = [CONSTANT + name for name, source in entry.program.sources.items() if source.constant]
    sections = {name: artifact.sections[entry.section(name)] for name in constants}
    module = replace(module, plan_version=None, no_plan="traced code is not replayed")
    return artifact.with_entry(traced.with_module(module), sections | {MODULE + module.target: Section.of(code)})
