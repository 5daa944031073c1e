"""Put a program, its weights, its reference and its code together as an artifact."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from anychip import __version__
from anychip.artifact import Artifact, reference
from anychip.artifact.artifact import CONSTANT, MODULE, PLAN, PROGRAM, TOKENIZER, WEIGHT, baked_section
from anychip.artifact.manifest import BuiltModule, Entry, Manifest, Module
from anychip.artifact.reference import ReferenceCall
from anychip.artifact.storage import spilling
from anychip.artifact.storage.container import Section
from anychip.core.dtypes import NUMPY, Array
from anychip.core.records import replace
from anychip.support import checksums
from anychip.targets import find_backend
from anychip.weights import derivations
from anychip.weights.layouts import PLAIN, Layout

# Makes a weight in a layout. `None` for a model without weights.
Packer = Callable[[str, Layout], Array] | None


def empty(name: str) -> Artifact:
    return Artifact(Manifest(name, __version__), {})


def with_program(
    artifact: Artifact, entry: Entry, values: Mapping[str, Array], ready: Mapping[str, Array]
) -> tuple[Artifact, Packer]:
    """Adds `entry`, whose program has its MLIR. Its weights come with its code, which decides how they are stored.

    `values` are the sources', and `ready` has the weights that have been made already.
    """
    program, make = entry.program, derivations.WeightBuilder(values.__getitem__)

    def made(weight: str) -> Array:
        return ready[weight] if weight in ready else make(program.weights[weight])

    whole = program.sources.keys() <= values.keys()
    fingerprint = checksums.fingerprint(checksums.checksum(made(name)) for name in program.weights) if whole else None
    sections = {PROGRAM: Section.of(zlib.compress(program.mlir.encode()))}
    for key, source in program.sources.items():
        if source.constant:
            sections[CONSTANT + key] = Section.of(PLAIN.pack(values[key]))
    entry = replace(entry, program=replace(program, mlir=""), fingerprint=fingerprint)
    return artifact.with_entry(entry, sections), (lambda weight, layout: layout.pack(made(weight))) if whole else None


def with_reference(
    artifact: Artifact, name: str, calls: Sequence[ReferenceCall], seeded: Sequence[ReferenceCall]
) -> Artifact:
    entry = artifact.entries[name]
    cases, sections = reference.store(entry.signature, calls)
    seeded_cases, more = reference.store(entry.signature, seeded, reference.SEEDED)
    return artifact.with_entry(replace(entry, cases=cases, seeded_cases=seeded_cases), sections | more)


def with_tokenizer(artifact: Artifact, tokenizer: Any) -> Artifact:
    text = {TOKENIZER: Section.of(zlib.compress(tokenizer.to_str().encode()))} if tokenizer else {}
    return Artifact(artifact.manifest, {**artifact.sections, **text})


def with_code(artifact: Artifact, name: str, built: Sequence[BuiltModule], pack: Packer) -> Artifact:
    """Adds or replaces modules of the entry `name`. The result is no longer what any file holds."""
    for module, code, plan, baked in built:
        entry = artifact.entries[name].with_module(module)
        outdated = entry.section(PLAN + module.target), baked_section(entry, module.target)
        kept = {key: each for key, each in artifact.sections.items() if key not in outdated}
        kept |= {baked_section(entry, module.target): Section.of(baked)} if baked else {}
        new = {MODULE + module.target: Section.of(code)} | ({PLAN + module.target: Section.of(plan)} if plan else {})
        artifact = Artifact(artifact.manifest, kept).with_entry(entry, new)
    artifact = Artifact(replace(artifact.manifest, anychip=__version__), artifact.sections)
    return _with_weights(artifact, artifact.entries[name], pack) if pack or not artifact.size(WEIGHT) else artifact


def _with_weights(artifact: Artifact, entry: Entry, pack: Packer) -> Artifact:
    """Add the entry's weights.

    Weights are stored as the CPU code reads them, in place; a GPU copies anyway. The first entry has the say.
    """
    old, weights = artifact.manifest.layouts, entry.file_weights
    readers = [other for other in [*artifact.entries.values()][::-1] if other.kind in ("method", "step")]
    bindings = [each for other in readers for module in other.modules if _on_host(module) for each in module.bindings]
    layouts = {name: layout for name, layout in old.items() if name not in weights}
    layouts |= {each.weight: each.layout for each in bindings if each.weight in weights and each.layout != PLAIN}
    sections = dict(artifact.sections)
    if pack:
        due = [name for name in weights if WEIGHT + name not in sections or layouts.get(name) != old.get(name)]
        size = sum(weights[name].size * NUMPY[weights[name].dtype].itemsize for name in due)
        made = spilling.sections([partial(pack, name, layouts.get(name, PLAIN)) for name in due], size)
        sections |= {WEIGHT + name: section for name, section in zip(due, made, strict=True)}
    return Artifact(replace(artifact.manifest, layouts=layouts), sections)


def _on_host(module: Module) -> bool:
    return (backend := find_backend(module.backend)) is not None and backend.on_host


def with_module(artifact: Artifact, name: str, module: Module) -> Artifact:
    return artifact.with_entry(artifact.entries[name].with_module(module))
