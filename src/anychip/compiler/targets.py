"""Build a program for each target and check it, falling back to the plain path where either fails."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from anychip.artifact import Artifact, reference, residency
from anychip.artifact.manifest import Module
from anychip.artifact.reference import Call
from anychip.compiler import assembly, cache
from anychip.compiler.extensions import Extensions
from anychip.core.program import Program
from anychip.errors import CompileError, DeviceError, MismatchError, RefusalError
from anychip.kernels.table import Table, source_hash
from anychip.lowering import pipeline
from anychip.lowering.iree import driver
from anychip.runtime import devices, hardware
from anychip.runtime.executor import Executor
from anychip.runtime.parameters import Parameters, SeededWeights, Weights
from anychip.runtime.verification import first_mismatch, wrong_op
from anychip.support import processes
from anychip.support.progress import log, step
from anychip.targets import Target

_COMPILER_BYTES = 3 << 29  # that one iree-compile may need


def checked_weights(artifact: Artifact) -> Weights:
    return Parameters(artifact, verify=False) if artifact.has_weights else SeededWeights(artifact)


def calls_to_check(artifact: Artifact) -> list[Call]:
    """Those that the file has for its `checked_weights`."""
    return reference.stored_calls(artifact, large=True) if artifact.has_weights else reference.seeded_calls(artifact)


def _replay(artifact: Artifact, device: devices.Device, module: Module, calls: Sequence[Call]) -> str | None:
    if mismatch := wrong_op(artifact, device, module.target):
        return mismatch
    return first_mismatch(Executor(artifact, device, module, checked_weights(artifact), None), artifact.manifest, calls)


@dataclass(frozen=True)
class Options:
    dump: Path | None
    tuning: Table
    cache: bool = True
    extensions: Extensions = field(default_factory=Extensions)
    strict: bool = False  # a failure is raised, in place of a fallback
    # Runs some calls on a device, and gives words for the first mismatch.
    check: Callable[[Artifact, devices.Device, Module, Sequence[Call]], str | None] = _replay


Failure = CompileError | MismatchError
_Outcome = tuple[dict[Target, tuple[Module, bytes]], dict[Target, Failure]]


def add_targets(
    artifact: Artifact, targets: Sequence[Target], pack: assembly.Packer, calls: Sequence[Call], options: Options
) -> Artifact:
    artifact, failures = _attempt(artifact, targets, pack, calls, options)
    for target in targets:
        ours = [entry for entry in options.tuning.entries if entry.chip == target.name]
        if stale := sum(entry.source != source_hash(target) for entry in ours):
            log.warning("%d tuned sites for %s are for other kernels, and are ignored. Tune again.", stale, target.name)
    for target, failure in failures.items():
        if options.strict or not target.has_plain_path:
            raise failure
        log.warning("%s\nTrying the plain path for %s, which is slower.", summary(failure), target.name)
        artifact, again = _attempt(artifact, [target.as_plain()], pack, calls, options)
        for final in again.values():
            raise final
        module = artifact.module(target.name)
        note = f"built on the plain path, without kernels. {summary(failure)}"
        artifact = assembly.amended(artifact, module.noted(note))
    return artifact


def summary(failure: Exception) -> str:
    return str(failure).partition("\n")[0]


def _attempt(
    artifact: Artifact, targets: Sequence[Target], pack: assembly.Packer, calls: Sequence[Call], options: Options
) -> tuple[Artifact, dict[Target, Failure]]:
    ops = reference.isolated_ops(artifact)
    (built, failures), *others = _generate([each.program() for each in (artifact, ops) if each], targets, options)
    for ops_built, ops_failures in others:
        assert ops is not None
        artifact = assembly.with_ops(artifact, assembly.with_code(ops, list(ops_built.values()), None))
        for target in built.keys() & ops_failures.keys():
            if options.strict:
                raise ops_failures[target]
            note = f"checked only as a whole. {summary(ops_failures[target])}"
            built[target] = built[target][0].noted(note), built[target][1]
    with step("Packing the weights"):
        artifact = assembly.with_code(artifact, list(built.values()), pack)
    for target, (module, _) in built.items():
        try:
            artifact = assembly.amended(artifact, _checked(artifact, module, calls, options))
        except MismatchError as error:
            failures[target] = error
    return artifact, failures


def _generate(programs: Sequence[Program], targets: Sequence[Target], options: Options) -> list[_Outcome]:
    """A model's program, and perhaps that of its isolated ops. iree-compile runs while the passes run for the next."""
    jobs: dict[tuple[int, Target], Future[tuple[Module, bytes]]] = {}
    outcomes: list[_Outcome] = [({}, {}) for _ in programs]
    cores, memory = hardware.usable_cores(), hardware.usable_bytes()
    with processes.pool(cores if memory is None else max(min(cores, memory // _COMPILER_BYTES), 1)) as pool:
        for (number, program), target in product(enumerate(programs), targets):
            folder = options.dump and options.dump / ("ops" if number else "") / target.name.replace(":", "-")
            try:
                with step(f"Lowering {'the isolated ops ' * number}for {target.name}"):
                    lowered = pipeline.lower(program, target, folder, options.tuning, options.extensions.operators)
                jobs[number, target] = pool.submit(_code, lowered, folder, options.cache and not folder)
            except RefusalError:
                raise
            except CompileError as error:
                outcomes[number][1][target] = error
        for (number, target), job in jobs.items():
            built, failures = outcomes[number]
            try:
                with step(f"Generating {'their ' * number}code for {target.name}"):
                    built[target] = job.result()
            except CompileError as error:
                failures[target] = error
    return outcomes


def _code(lowered: pipeline.Lowered, dump: Path | None, cached: bool) -> tuple[Module, bytes]:
    name = cache.key(driver.depends_on(lowered)) if cached else None
    if name and (found := cache.read(name)):
        return driver.describe(lowered, found[1:], bool(found[0])), found[1:]
    module, code = driver.compile_module(lowered, dump)
    if name:
        cache.write(name, bytes([module.workspace]) + code)
    return module, code


def _checked(artifact: Artifact, module: Module, calls: Sequence[Call], options: Options) -> Module:
    """Run `module` on every kind of device here that can, and record where it agreed with PyTorch."""
    found = devices.usable(module.backend) if any(call.answers is not None for call in calls) else ()
    able = {device.description: device for device in found if device.runs(module)}
    for description, device in able.items():
        try:
            with step(f"Checking {module.target} on {device}"), residency.bounded(artifact.sections.values()):
                mismatch = options.check(artifact, device, module, calls)
        except DeviceError as error:  # it may only be too small for this model, and the file is for other machines too
            log.warning("%s", error)
            module = module.noted(f"not checked: {error}")
            continue
        if mismatch:
            narrow = artifact.manifest.program.precision in ("f16", "bf16")
            other = "use a wider dtype if the model's values need one" if narrow else "try static shapes"
            raise MismatchError(
                f"The code for {module.target} disagrees with PyTorch on {device}: {mismatch}.\n"
                f"Leave that target out, or {other}."
            )
        module = replace(module, checked_on=(*module.checked_on, description))
    return module
