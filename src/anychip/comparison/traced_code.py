"""Build traced code from the file's program. This is the only part of a comparison that needs the compiler."""

import os
from collections.abc import Callable

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.artifact.selection import selected
from anychip.artifact.traced_code import with_traced
from anychip.comparison.results import WITNESS
from anychip.core.records import replace
from anychip.core.target import Target
from anychip.errors import CompileError
from anychip.support.progress import announce, log
from anychip.targets import HOST, TARGETS, backend, find_backend, parse_targets
from anychip.targets.backend import BuildOptions

Builder = Callable[[Artifact, Entry, str], Artifact]


def add_traced_code(source: str | os.PathLike[str] | Artifact, entry: str | None = None) -> Artifact:
    """The same model, on which `compare(locate=True)` works without the compiler. Its ordinary code is unchanged.

    `entry` names the one method, or the generation step, to trace. By default all are traced.
    """
    artifact = Artifact.open(source)
    entries, build = selected(artifact, entry), builder(artifact)
    for each in entries:
        for module in each.modules:
            if find_backend(module.backend) is None:
                log.warning("Leaving out %s, whose backend is not installed.", module.target)
            else:
                artifact = build(artifact, each, module.target)
        try:
            artifact = build(artifact, each, WITNESS)
        except CompileError as error:
            log.warning("Leaving out the CPU code without kernels, which serves as a second opinion. %s", error)
    return replace(artifact, path=None)


def find(artifact: Artifact, entry: Entry, target: str) -> Entry | None:
    """The traced code of `entry`, if it has `target` from a toolchain that built the entry's ordinary code."""
    toolchains, traced = {module.toolchain for module in entry.modules}, artifact.derived(entry, "traced")
    has_target = traced and target in traced.targets and traced.module(target).toolchain in toolchains
    return traced if has_target else None


def builder(source: Artifact) -> Builder:
    """A function that adds an entry's traced code for one target. Raises `CompileError` without the compiler."""
    try:
        from anychip.lowering.custom.customization import Customization
        from anychip.lowering.custom.user_kernels import UserKernels
        from anychip.lowering.instrumentation.probes import instrument
        from anychip.ops.base.registry import heavy_ops
    except ImportError as error:
        raise CompileError(
            f"Locating needs traced code, which {source} lacks, and there is no compiler here to build it. On a machine"
            " with anychip[compile], run `anychip compare FILE --trace TRACED.anychip`, and use that file here."
        ) from error

    def build(artifact: Artifact, entry: Entry, name: str) -> Artifact:
        target = _target(name)
        if name in entry.targets and entry.module(name).plain:
            target = target.as_plain()
        kept = Customization.of(artifact)
        tuning = kept.table([target])
        with announce(f"Building traced code of {entry.name} for {name}"):
            program, probes = instrument(artifact.program(entry), heavy_ops())
            options = BuildOptions(None, tuning, UserKernels(compiled=kept.kernels))
            module, code, *_ = backend(target.backend).build(program, target, options).generate()
        return with_traced(artifact, entry, probes, module, code)

    return build


def _target(name: str) -> Target:
    if name == WITNESS:
        widespread = min(parse_targets(HOST), key=lambda target: target.rank)
        return replace(widespread, name=WITNESS, kernels=())
    if name not in TARGETS:
        raise CompileError(f"This release does not know the target {name}. Upgrade anychip.")
    return TARGETS[name]
