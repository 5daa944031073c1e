"""Put a program, its weights, its reference and its code together as an artifact."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from anychip import __version__
from anychip.artifact import Artifact, reference, residency
from anychip.artifact.artifact import CONSTANT, MODULE, PROGRAM, STEP, TOKENIZER, WEIGHT
from anychip.artifact.container import Section
from anychip.artifact.manifest import Generation, Manifest, Module
from anychip.artifact.reference import Call
from anychip.core.dtypes import NUMPY, Array
from anychip.core.program import Program
from anychip.weights import derivations
from anychip.weights.layouts import PLAIN, Layout

# Makes a weight in a layout. `None` for a model without weights.
Packer = Callable[[str, Layout], Array] | None


def begin(
    name: str, program: Program, values: Mapping[str, Array], ready: Mapping[str, Array]
) -> tuple[Artifact, Packer]:
    """An artifact with no reference, code or weights yet: how the weights are stored depends on the code.

    `values` are the sources', and `ready` has the weights that have been made already.
    """
    make = derivations.Maker(values.__getitem__)

    def made(weight: str) -> Array:
        return ready[weight] if weight in ready else make(program.weights[weight])

    whole = program.sources.keys() <= values.keys()
    fingerprint = (
        derivations.fingerprint(derivations.checksum(made(weight)) for weight in program.weights) if whole else None
    )
    sections = {PROGRAM: Section.of(zlib.compress(program.mlir.encode()))}
    for key, source in program.sources.items():
        if source.constant:
            sections[CONSTANT + key] = Section.of(PLAIN.pack(values[key]))
    manifest = Manifest(name, __version__, replace(program, mlir=""), (), {}, (), fingerprint)
    return Artifact(manifest, sections), (lambda weight, layout: layout.pack(made(weight))) if whole else None


def with_reference(artifact: Artifact, calls: Sequence[Call], seeded: Sequence[Call]) -> Artifact:
    signature = artifact.manifest.program.signature
    cases, sections = reference.store(signature, calls)
    seeded_cases, more = reference.store(signature, seeded, reference.SEEDED)
    manifest = replace(artifact.manifest, cases=cases, seeded_cases=seeded_cases)
    return Artifact(manifest, {**artifact.sections, **sections, **more})


def with_ops(artifact: Artifact, ops: Artifact) -> Artifact:
    """`ops` is as `reference.isolated_ops` gives it."""
    own = {reference.OPS + name: section for name, section in ops.sections.items()}
    return Artifact(replace(artifact.manifest, ops=ops.manifest), {**artifact.sections, **own})


def noted(artifact: Artifact, **fields: Any) -> Artifact:
    return Artifact(replace(artifact.manifest, **fields), artifact.sections)


def with_tokenizer(artifact: Artifact, tokenizer: Any) -> Artifact:
    text = {TOKENIZER: Section.of(zlib.compress(tokenizer.to_str().encode()))} if tokenizer else {}
    return Artifact(artifact.manifest, {**artifact.sections, **text})


def with_step(artifact: Artifact, generation: Generation, step: Artifact) -> Artifact:
    own = {STEP + name: section for name, section in step.sections.items() if not name.startswith(WEIGHT)}
    generation = replace(generation, step=replace(step.manifest, layouts={}))
    return Artifact(replace(artifact.manifest, generation=generation), {**artifact.sections, **own})


def without_step(artifact: Artifact, reason: str) -> Artifact:
    kept = {name: section for name, section in artifact.sections.items() if not name.startswith(STEP)}
    return Artifact(replace(artifact.manifest, generation=None, cannot_generate=reason), kept)


def with_code(artifact: Artifact, built: Sequence[tuple[Module, bytes]], pack: Packer) -> Artifact:
    """Adds or replaces modules. Weights are stored as the CPU code reads them, in place; a GPU copies anyway."""
    old, program = artifact.manifest, artifact.manifest.program
    modules = {module.target: module for module in (*old.modules, *(module for module, _ in built))}.values()
    stored = [name for name in program.weights if not program.is_constant(name)]
    read = {b.weight: b.layout for m in modules if m.backend == "cpu" for b in m.bindings if b.layout != PLAIN}
    layouts = (
        {name: read[name] for name in stored if name in read} if pack or not artifact.size(WEIGHT) else old.layouts
    )
    sections = {**artifact.sections, **{MODULE + module.target: Section.of(code) for module, code in built}}
    if pack:
        due = [name for name in stored if WEIGHT + name not in sections or layouts.get(name) != old.layouts.get(name)]
        size = sum(program.weights[name].size * NUMPY[program.weights[name].dtype].itemsize for name in due)
        made = residency.sections([partial(pack, name, layouts.get(name, PLAIN)) for name in due], size)
        sections |= {WEIGHT + name: section for name, section in zip(due, made, strict=True)}
    return Artifact(replace(old, anychip=__version__, modules=tuple(modules), layouts=layouts), sections)


def amended(artifact: Artifact, module: Module) -> Artifact:
    modules = tuple(module if old.target == module.target else old for old in artifact.manifest.modules)
    return Artifact(replace(artifact.manifest, modules=modules), artifact.sections)
