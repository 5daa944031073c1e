"""`anychip.compile`: export, lower for each target, check against PyTorch, and assemble the artifact."""

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from anychip import __version__
from anychip.artifact import Artifact, reference
from anychip.artifact.artifact import CONSTANT, MODULE, PROGRAM, WEIGHT
from anychip.artifact.container import Section
from anychip.artifact.manifest import Manifest, Module
from anychip.artifact.reference import Call
from anychip.dtypes import Array
from anychip.errors import CompileError, MismatchError
from anychip.program import Program
from anychip.progress import log, step
from anychip.runtime import devices, hardware
from anychip.runtime.executor import Executor
from anychip.runtime.parameters import Parameters
from anychip.runtime.verification import first_mismatch
from anychip.targets import TARGETS, Target, parse_targets
from anychip.weights import recipes
from anychip.weights.layouts import PLAIN, Layout

_DTYPES = {
    **dict.fromkeys(("f32", "fp32", "float32", "float"), "f32"),
    **dict.fromkeys(("f16", "fp16", "float16", "half"), "f16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
}


def compile(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    targets: str | Iterable[str] | None = None,
    dtype: Any = None,
    quantize: Any = None,
    calibration: Any = None,
    *,
    shapes: Mapping[str, Sequence[int | tuple[int, int | None]]] | None = None,
    trust_remote_code: bool = False,
    dump: str | os.PathLike[str] | None = None,
) -> Artifact:
    """Compile `model` for `targets` ("cpu" by default), and check each one that this machine can run against PyTorch.

    `model` is an `nn.Module`, an `ExportedProgram`, a Hugging Face id or folder, a `.pt2` file, or `file.py:function`.
    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export`, and are inferred for Hugging Face models.
    `shapes` resizes inputs by name, with a number or a `(least, most)` range for each axis.
    Given an artifact or an `.anychip` file, it adds `targets` to it. `dump` is a folder for the IR after each pass.
    """
    chosen = None if targets is None else parse_targets(targets)
    if quantize is not None or calibration is not None:
        raise CompileError(
            "This release does not quantize. Leave out quantize and calibration; dtype='f16' halves the size."
        )
    name = None if dtype is None else str(dtype).strip().lower().removeprefix("torch.")
    if name is not None and name not in _DTYPES:
        raise CompileError(f"There is no dtype {dtype!r}. Use f32, f16 or bf16.")
    folder = None if dump is None else Path(dump)
    if isinstance(model, Artifact) or (isinstance(model, str | os.PathLike) and Path(model).suffix == ".anychip"):
        if any(option is not None for option in (args, kwargs, dynamic_shapes, shapes, dtype)):
            raise CompileError(
                "A compiled file has its inputs and dtype fixed. To change them, compile the original model."
            )
        return _add_targets(Artifact.open(model), chosen or (), folder)

    try:
        from anychip import models
        from anychip.frontend.capture import capture
        from anychip.frontend.oracle import Oracle
        from anychip.lowering.pipeline import optimise
    except ModuleNotFoundError as error:
        raise _needs_extra(error) from error
    subject = models.resolve(model, args, kwargs, dynamic_shapes, shapes, trust_remote_code)
    with step("Exporting"):
        captured = capture(subject, name and _DTYPES[name])
    with step("Running PyTorch for the reference"):
        signature, calls = Oracle(subject, captured).consult()
    with step("Optimising"):
        program = optimise(replace(captured.program, signatures={"main": signature}), folder and folder / "shared")
    modules, sections = _build(program, chosen or parse_targets("cpu"), folder)
    with step("Packing the weights"):
        layouts = _stored_layouts(program, modules)
        weights, fingerprint = _weight_sections(program, captured.values, layouts)
    cases, samples = reference.store(signature, calls)
    manifest = Manifest(
        subject.name, __version__, replace(program, mlir=""), tuple(modules), layouts, cases, fingerprint
    )
    sections |= {PROGRAM: Section.of(zlib.compress(program.mlir.encode())), **samples, **weights}
    return _checked(Artifact(manifest, sections), calls, {module.target for module in modules})


def _needs_extra(error: ModuleNotFoundError) -> CompileError:
    return CompileError(f"Compiling needs {error.name}. In anychip's folder, run: pip install '.[compile]'")


def _add_targets(old: Artifact, targets: Sequence[Target], dump: Path | None) -> Artifact:
    """Also rebuilds the code that another release of IREE made."""
    try:
        from anychip.lowering.compiler import VERSION
    except ModuleNotFoundError as error:
        raise _needs_extra(error) from error
    stale = [TARGETS[module.target] for module in old.manifest.modules if module.iree != VERSION]
    program = old.program()
    built, code = _build(program, list(dict.fromkeys([*stale, *targets])), dump)
    modules = tuple({module.target: module for module in (*old.manifest.modules, *built)}.values())
    sections = {name: Section(old.read(name), section.checksum) for name, section in old.sections.items()} | code
    layouts = _stored_layouts(program, modules)
    for name, layout in layouts.items():
        if old.has_weights and layout != old.manifest.layouts.get(name, PLAIN):
            sections[WEIGHT + name] = Section.of(Parameters(old).get(name, layout))
    manifest = replace(old.manifest, anychip=__version__, modules=modules, layouts=layouts)
    return _checked(Artifact(manifest, sections), reference.stored_calls(old), {module.target for module in built})


def _build(program: Program, targets: Sequence[Target], dump: Path | None) -> tuple[list[Module], dict[str, Section]]:
    from anychip.lowering.compiler import VERSION, compile_module
    from anychip.lowering.pipeline import lower

    modules, jobs = [], {}
    pool = ThreadPoolExecutor(hardware.usable_cores())
    try:
        for target in targets:
            folder = dump and dump / target.name.replace(":", "-")
            with step(f"Lowering for {target.name}"):
                lowered = lower(program, target, folder)
            jobs[target.name] = pool.submit(compile_module, lowered, folder)
            requires = tuple(sorted(target.requires))
            modules.append(Module(target.name, requires, target.rank, VERSION, lowered.bindings, lowered.sites))
        sections = {}
        for name, job in jobs.items():
            with step(f"Generating code for {name}"):
                sections[MODULE + name] = Section.of(job.result())
    finally:
        pool.shutdown(cancel_futures=True)
    return modules, sections


def _stored_layouts(program: Program, modules: Iterable[Module]) -> dict[str, Layout]:
    """What the CPU code reads, since it reads the file in place. A GPU copies anyway, and repacks as it does."""
    bindings = [binding for module in modules if module.backend == "cpu" for binding in module.bindings]
    return {b.weight: b.layout for b in bindings if b.layout != PLAIN and not program.is_constant(b.weight)}


def _weight_sections(
    program: Program, values: Mapping[str, Array], layouts: Mapping[str, Layout]
) -> tuple[dict[str, Section], str | None]:
    constants = [name for name, source in program.sources.items() if source.constant]
    sections = {CONSTANT + name: Section.of(PLAIN.pack(values[name])) for name in constants}
    if not program.sources.keys() <= values.keys():
        return sections, None
    checksums = []
    for name, recipe in program.weights.items():
        weight = recipes.replay(recipe, values.__getitem__)
        checksums.append(recipes.checksum(weight))
        if not program.is_constant(name):
            sections[WEIGHT + name] = Section.of(layouts.get(name, PLAIN).pack(weight))
    return sections, recipes.fingerprint(checksums)


def _checked(artifact: Artifact, calls: Sequence[Call], targets: set[str]) -> Artifact:
    """Run each of `targets` on every kind of device here that can, and record where it agreed with PyTorch."""
    modules = []
    for module in artifact.manifest.modules:
        if module.target in targets and artifact.has_weights and calls[0].answers is not None:
            found = devices.find(module.backend)
            able = {
                d.description: d for d in found if not isinstance(d, str) and d.features.issuperset(module.requires)
            }
            for device in able.values():
                with step(f"Checking {module.target} on {device}"):
                    mismatch = first_mismatch(
                        Executor(artifact, device, module, Parameters(artifact, verify=False), None), calls
                    )
                if mismatch:
                    raise MismatchError(f"The code for {module.target} disagrees with PyTorch on {device}: {mismatch}.")
            module = replace(module, checked_on=tuple(able))
        if not module.checked_on:
            log.info("%s is compiled, not run", module.target)
        modules.append(module)
    return Artifact(replace(artifact.manifest, modules=tuple(modules)), artifact.sections)
