"""Build traced code from the file's program. This is the only part of a comparison that needs the compiler."""

import os
from collections.abc import Callable, Iterable

from anychip.artifact import Artifact
from anychip.artifact.tracing import Tracing
from anychip.comparison.results import WITNESS
from anychip.core.records import replace
from anychip.core.target import Target
from anychip.errors import CompileError
from anychip.support.progress import log, step
from anychip.targets import HOST, TARGETS, backend, parse_targets
from anychip.targets.backend import BuildOptions

Builder = Callable[[Artifact, str], Artifact]


def add_traced_code(source: str | os.PathLike[str] | Artifact) -> Artifact:
    """The same model, on which `compare(locate=True)` works without the compiler. Its ordinary code is unchanged."""
    artifact = Artifact.open(source)
    build = builder(artifact)
    for target in artifact.targets:
        artifact = build(artifact, target)
    try:
        artifact = build(artifact, WITNESS)
    except CompileError as error:
        log.warning("Leaving out the CPU code without kernels, which serves as a second opinion. %s", error)
    return replace(artifact, path=None)


def missing(artifact: Artifact, targets: Iterable[str]) -> list[str]:
    """Those of `targets` that have no traced code from the IREE release that built the file."""
    releases = {module.toolchain for module in artifact.main.modules}
    present = {module.target for module in Tracing.of(artifact).modules if module.toolchain in releases}
    return [target for target in targets if target not in present]


def builder(source: Artifact) -> Builder:
    """A function that adds one target's traced code. Raises `CompileError` if the compiler is not installed."""
    try:
        from anychip.lowering.customization import Customization
        from anychip.lowering.passes.select.select_kernels import Selection
        from anychip.lowering.probes import instrument
        from anychip.lowering.user_kernels import UserKernels
    except ImportError as error:
        raise CompileError(
            f"Locating needs traced code, which {source} lacks, and there is no compiler here to build it. On a machine"
            " with anychip[compile], run `anychip compare FILE --trace TRACED.anychip`, and use that file here."
        ) from error

    def build(artifact: Artifact, name: str) -> Artifact:
        target = _target(name)
        if name in artifact.targets and artifact.main.module(name).plain:
            target = target.as_plain()
        kept = Customization.of(artifact)
        tuning = kept.table([target])
        with step(f"Building traced code for {name}"):
            program, probes = instrument(artifact.program(artifact.main), Selection(target).as_pass().roots)
            options = BuildOptions(None, tuning, UserKernels(compiled=kept.kernels))
            module, code, _ = backend(target.backend).build(program, target, options).generate()
        old = Tracing.of(artifact)
        others = [other for other in old.modules if other.target != name and old.probes == probes]
        return Tracing(probes, (*others, module)).attach(artifact, {name: code})

    return build


def _target(name: str) -> Target:
    if name == WITNESS:
        widespread = min(parse_targets(HOST), key=lambda target: target.rank)
        return replace(widespread, name=WITNESS, kernels=())
    if name not in TARGETS:
        raise CompileError(f"This release does not know the target {name}. Upgrade anychip.")
    return TARGETS[name]
