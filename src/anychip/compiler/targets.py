"""Build a program for each target and check it, falling back to the plain path where either fails."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import product

from msgspec import msgpack

from anychip.artifact import Artifact, reference
from anychip.artifact.manifest import BuiltModule, Entry, Module
from anychip.artifact.reference import ReferenceCall
from anychip.artifact.storage import spilling
from anychip.compiler import assembly
from anychip.compiler.caching import cache
from anychip.compiler.options import Options
from anychip.core.program import Program
from anychip.core.records import replace
from anychip.core.target import Target
from anychip.errors import CompileError, DeviceError, MismatchError, RefusalError
from anychip.runtime.checking.verification import check_calls, wrong_op
from anychip.runtime.weight_store import SeededWeights, Weights, WeightStore
from anychip.support import processes
from anychip.support.memory import usable_bytes
from anychip.support.progress import announce, log
from anychip.support.threads import usable_cores
from anychip.targets import backend, devices, registry
from anychip.targets.backend import Build, BuildOptions
from anychip.weights.layouts import PLAIN, Layout

_COMPILER_BYTES = 3 << 29  # that one iree-compile may need


def checked_weights(artifact: Artifact) -> Weights:
    return WeightStore(artifact, verify=False) if artifact.has_weights else SeededWeights(artifact)


def calls_to_check(artifact: Artifact, entry: Entry) -> list[ReferenceCall]:
    """The reference calls that the file has for its `checked_weights`."""
    method = artifact.method_of(entry)
    if artifact.has_weights:
        return reference.stored_calls(artifact, method, large=True)
    return reference.seeded_calls(artifact, method)


Failure = CompileError | MismatchError
_Outcome = tuple[dict[Target, BuiltModule], dict[Target, Failure]]


def add_targets(
    artifact: Artifact,
    name: str,
    targets: Sequence[Target],
    pack: assembly.Packer,
    calls: Sequence[ReferenceCall],
    options: Options,
) -> Artifact:
    """Add code for the entry `name`, and for its isolated ops. `calls` are to check it with."""

    def add(artifact: Artifact, targets: Sequence[Target]) -> Artifact:
        artifact, failures = _attempt(artifact, name, targets, pack, calls, options)
        for target in targets:
            if stale := len(options.tuning.outdated(target)):
                log.warning(
                    "%d tuned sites for %s are for other kernels, and are ignored. Tune again.", stale, target.name
                )
        for target, failure in failures.items():
            if options.strict or not target.has_plain_path:
                raise failure
            log.warning("%s\nTrying the plain path for %s, which is slower.", summary(failure), target.name)
            artifact, again = _attempt(artifact, name, [target.as_plain()], pack, calls, options)
            for final in again.values():
                raise final
            module = artifact.entries[name].module(target.name)
            note = f"built on the plain path, without kernels. {summary(failure)}"
            artifact = assembly.with_module(artifact, name, module.noted(note))
        return artifact

    is_optional = artifact.entries[name].kind == "step" and not options.strict
    return _add_step(artifact, targets, add) if is_optional else add(artifact, targets)


def _add_step(
    artifact: Artifact, targets: Sequence[Target], add: Callable[[Artifact, Sequence[Target]], Artifact]
) -> Artifact:
    """A target that cannot build the generation step is left without it, unless it had one, or no target has."""
    if len(targets) > 1:
        with suppress(CompileError, MismatchError):
            return add(artifact, targets)
    failures: dict[str, Failure] = {}
    for target in targets:
        try:
            artifact = add(artifact, [target])
        except (CompileError, MismatchError) as error:
            if target.name in artifact.step().targets:
                raise
            failures[target.name] = error
    entry = artifact.step()
    for failed, failure in failures.items():
        if not entry.modules:
            raise failure
        log.warning("The code for %s gives logits, but cannot generate: %s", failed, summary(failure))
    reasons = {failed: summary(failure) for failed, failure in failures.items()}
    return artifact.with_entry(replace(entry, unbuilt=entry.unbuilt | reasons))


def packed_layouts(artifact: Artifact, entry: Entry, target: Target) -> dict[str, Layout]:
    """For a method, the weights that the other methods' code for `target` reads in panels."""
    others = [other for other in artifact.methods if entry.kind == "method" and other.name != entry.name]
    modules = (module for other in others for module in other.modules if module.target == target.name)
    return {each.weight: each.layout for module in modules for each in module.bindings if each.layout.panel}


def summary(failure: Exception) -> str:
    return str(failure).partition("\n")[0]


def _attempt(
    artifact: Artifact,
    name: str,
    targets: Sequence[Target],
    pack: assembly.Packer,
    calls: Sequence[ReferenceCall],
    options: Options,
) -> tuple[Artifact, dict[Target, Failure]]:
    ops = artifact.derived(entry := artifact.entries[name], "ops")
    programs = [artifact.program(each) for each in (entry, ops) if each]
    (built, failures), *others = _generate(programs, targets, options, partial(packed_layouts, artifact, entry), pack)
    for ops_built, ops_failures in others:
        assert ops is not None
        artifact = assembly.with_code(artifact, ops.name, list(ops_built.values()), None)
        for target in built.keys() & ops_failures.keys():
            cause = ops_failures[target]
            failures[target] = CompileError(f"The isolated ops, which check the model's kernels, do not build. {cause}")
            del built[target]
    with announce("Packing the weights"):
        artifact = assembly.with_code(artifact, name, list(built.values()), pack)
    for target, (module, *_) in built.items():
        try:
            artifact = assembly.with_module(artifact, name, _checked(artifact, artifact.entries[name], module, calls))
        except MismatchError as error:
            failures[target] = error
    return artifact, failures


def _generate(
    programs: Sequence[Program],
    targets: Sequence[Target],
    options: Options,
    layouts: Callable[[Target], Mapping[str, Layout]],
    pack: assembly.Packer,
) -> list[_Outcome]:
    """A model's program, and perhaps that of its isolated ops. iree-compile runs while the passes run for the next."""
    jobs: dict[tuple[int, Target], Future[BuiltModule]] = {}
    outcomes: list[_Outcome] = [({}, {}) for _ in programs]
    weights = (lambda name: pack(name, PLAIN)) if pack else None
    cores, memory = usable_cores(), usable_bytes()
    with processes.pool(cores if memory is None else max(min(cores, memory // _COMPILER_BYTES), 1)) as pool:
        for (number, program), target in product(enumerate(programs), targets):
            folder = options.dump and options.dump / ("ops" if number else "") / target.name.replace(":", "-")
            try:
                with (
                    announce(f"Lowering {'the isolated ops ' * number}for {target.name}"),
                    registry.building(target.backend),
                ):
                    given = BuildOptions(folder, options.tuning, options.extensions.operators)
                    given = given if number else replace(given, layouts=layouts(target), weights=weights)
                    build = backend(target.backend).build(program, target, given)
                jobs[number, target] = pool.submit(_generated, build, target, options.cache and not folder)
            except RefusalError:
                raise
            except CompileError as error:
                outcomes[number][1][target] = error
        for (number, target), job in jobs.items():
            built, failures = outcomes[number]
            try:
                with announce(f"Generating {'their ' * number}code for {target.name}"):
                    built[target] = job.result()
            except CompileError as error:
                failures[target] = error
    return outcomes


def _generated(build: Build, target: Target, cached: bool) -> BuiltModule:
    name = cache.key(registry.identity(target.backend), build.inputs) if cached and build.inputs is not None else None
    if name and (found := cache.read(name)):
        return msgpack.decode(found, type=BuiltModule)
    with registry.building(target.backend):
        built = build.generate()
    if name:
        cache.write(name, msgpack.encode(built))
    return built


def _checked(artifact: Artifact, entry: Entry, module: Module, calls: Sequence[ReferenceCall]) -> Module:
    """Run `module` on every kind of device here that can, and record where it agreed with PyTorch."""
    found = devices.usable(module.backend) if any(call.answers is not None for call in calls) else ()
    able = {device.description: device for device in found if device.runs(module)}
    for description, device in able.items():
        try:
            with announce(f"Checking {module.target} on {device}"), spilling.bounded(artifact.sections.values()):
                mismatch = wrong_op(artifact, entry, device, module.target)
                mismatch = mismatch or check_calls(artifact, entry, device, module, checked_weights(artifact), calls)
        except DeviceError as error:  # it may only be too small for this model, and the file is for other machines too
            log.warning("%s", error)
            module = module.noted(f"not checked: {error}")
            continue
        if mismatch:
            narrow = entry.program.precision in ("f16", "bf16")
            other = "use a wider dtype if the model's values need one" if narrow else "try static shapes"
            users = sorted({site.op for site in module.sites if site.kernel and "::" in site.op})
            advice = f"Check the kernel for {' and '.join(users)}" if users else f"Leave that target out, or {other}"
            raise MismatchError(
                f"The code for {module.target} disagrees with PyTorch on {device}: {mismatch}.\n{advice}."
            )
        module = replace(module, checked_on=(*module.checked_on, description))
    return module
