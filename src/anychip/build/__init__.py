"""`anychip.compile`: export, lower for each target, check against PyTorch, and assemble the artifact."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anychip.artifact import Artifact, reference
from anychip.artifact.manifest import Module
from anychip.build import assembly
from anychip.build.recall import recalled
from anychip.errors import CompileError, MismatchError, RefusalError, WeightsError
from anychip.kernels.table import Table
from anychip.program import Program
from anychip.progress import log, step
from anychip.runtime.executor import stale
from anychip.runtime.parameters import Parameters
from anychip.targets import TARGETS, Target, parse_targets
from anychip.weights.schemes import Quantization

if TYPE_CHECKING:
    from anychip.build.targets import Options
    from anychip.frontend.subject import Subject
    from anychip.lowering.rewriter import Pass

_DTYPES = {
    **dict.fromkeys(("f32", "fp32", "float32", "float"), "f32"),
    **dict.fromkeys(("f16", "fp16", "float16", "half"), "f16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    "tf32": "tf32",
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
    tuning: str | os.PathLike[str] | Table | None = None,
    generate: bool = True,
    cache: bool = True,
    extensions: Sequence[Any] = (),
) -> Artifact:
    """Compile `model` for `targets` ("cpu" by default), and check each one that this machine can run against PyTorch.

    `model` is an `nn.Module`, an `ExportedProgram`, a Hugging Face id or folder, a `.pt2` or `.onnx` file, or
    `file.py:function`.
    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export`, and are inferred for Hugging Face models.
    `shapes` resizes inputs by name, with a number or a `(least, most)` range for each axis.
    `quantize` is "int8", "w8a8", "int4", "fp8", an `anychip.Quantization`, or a dict or a JSON file of its fields.
    `calibration` is a text file, a folder of images, an .npz file, a list of texts, or a list of example inputs.
    Given an artifact or an `.anychip` file, it adds `targets` to it. `dump` is a folder for the IR after each pass.
    `tuning` is what `anychip.tune` returned or saved. `generate=False` leaves out a language model's code for `LLM`.
    `cache=False` neither reads nor writes the results of other compiles.
    `extensions` are passes and operators from `anychip.extend`, or Python files that list them in `EXTENSIONS`.
    """
    several = isinstance(targets, Iterable) and not isinstance(targets, str)
    names = None if targets is None else list(targets) if several else [str(targets)]
    if names is not None:
        parse_targets(names)  # a mistake is found now, not after the export
    recipe = None if quantize is None else Quantization.of(quantize)
    if recipe is None and calibration is not None:
        raise CompileError("Calibration is for quantizing. Also give a scheme, such as --quantize int4.")
    name = None if dtype is None else str(dtype).strip().lower().removeprefix("torch.")
    if name is not None and name not in _DTYPES:
        raise CompileError(f"There is no dtype {dtype!r}. Use f32, tf32, f16 or bf16.")
    folder = None if dump is None else Path(dump)
    table = tuning if isinstance(tuning, Table) else Table() if tuning is None else Table.read(tuning)
    _require("iree.compiler")
    from anychip.build.extensions import Extensions
    from anychip.build.targets import Options

    options = Options(folder, table, cache, Extensions.of(extensions))
    if isinstance(model, Artifact) or (isinstance(model, str | os.PathLike) and Path(model).suffix == ".anychip"):
        if any(option is not None for option in (args, kwargs, dynamic_shapes, shapes, dtype, recipe)):
            raise CompileError(
                "A file has its inputs, dtype and quantization fixed. To change them, compile the original model."
            )
        old = Artifact.open(model)
        tuned = [name for name in old.targets if any(entry.chip == name for entry in table.entries)]
        names = [*(names or ()), *tuned]
        added = parse_targets(names, *old.manifest.program.arithmetic) if names else ()
        return _extend(old, [*(TARGETS[module.target] for module in stale(old)), *added], options)

    _require("torch", "torch_mlir")
    short, names = name and _DTYPES[name], names or ["cpu"]

    def make() -> Artifact:
        from anychip import models

        subject = models.resolve(model, args, kwargs, dynamic_shapes, shapes, trust_remote_code)
        subject = replace(subject, decompositions=options.extensions.decompositions())
        return _create(subject, short, names, options, recipe, calibration, generate)

    in_python = trust_remote_code or extensions or any(each is not None for each in (args, kwargs, dynamic_shapes))
    if not cache or folder or in_python:
        return make()
    plain = short, names, repr(shapes), repr(recipe), repr(table.entries), generate
    return recalled(model, calibration, parse_targets(names), plain, make)


def rebuild(old: Artifact, modules: Sequence[Module]) -> Artifact:
    """The same artifact, with new code in place of `modules`."""
    from anychip.build.targets import Options

    return _extend(old, [TARGETS[module.target] for module in modules], Options(None, Table()))


def _require(*packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise CompileError(f"Compiling needs {', '.join(missing)}. In anychip's folder, run: pip install '.[compile]'")


def _create(
    subject: "Subject",
    dtype: str | None,
    names: Sequence[str],
    options: "Options",
    recipe: Quantization | None,
    calibration: Any,
    generate: bool,
) -> Artifact:
    from anychip.build.generation import add_generation
    from anychip.build.preprocessing import add_preprocessing
    from anychip.build.targets import add_targets, summary
    from anychip.frontend.capture import capture
    from anychip.frontend.oracle import Oracle
    from anychip.lowering.pipeline import LAYERS, PLAIN, SHARED, optimise
    from anychip.quantization import Outcome, Quantizer

    dump = options.dump
    with step("Exporting"):
        captured = capture(subject, "f32" if dtype == "tf32" else dtype)
        if dtype == "tf32" and captured.program.precision == "f32":
            captured = replace(captured, program=replace(captured.program, precision=dtype))
    with step("Running PyTorch for the reference"):
        signature, calls = Oracle(subject, captured).consult()
    exported = replace(captured.program, signatures={"main": signature})
    quantizer = Quantizer(recipe, calibration, subject, exported, captured.values) if recipe or subject.packed else None
    kinds, frozen = (quantizer.kinds, quantizer.frozen) if quantizer else (None, frozenset())

    def finish(program: Program, passes: Sequence["Pass"]) -> Artifact:
        outcome = Outcome(program, calls, {}, None)
        if quantizer:
            with step("Quantizing"):
                outcome = quantizer.apply(program, calls, dump and dump / "quantized")
        program = outcome.program
        artifact, pack = assembly.begin(subject.name, program, captured.values, outcome.calls, outcome.weights)
        artifact = assembly.noted(artifact, quantization=outcome.cost)
        artifact = add_preprocessing(artifact, subject)
        artifact = add_targets(artifact, parse_targets(names, *program.arithmetic), pack, outcome.calls, options)
        if not generate:
            return assembly.without_step(artifact, "it was compiled with --no-generate")
        shared = partial(optimise, passes=[*passes, *outcome.passes], kinds=kinds, frozen=frozen)
        return add_generation(artifact, subject, "f32" if dtype == "tf32" else dtype, shared, options)

    optimised, passes = None, (*options.extensions.passes, *SHARED)
    try:
        with step("Optimising"):
            optimised = optimise(exported, passes, dump and dump / "shared", kinds, frozen)
        return finish(optimised, passes)
    except RefusalError:
        raise
    except (CompileError, MismatchError, WeightsError) as failure:
        fewest = PLAIN + LAYERS * bool(quantizer)
        plain = optimise(exported, fewest, dump and dump / "shared-plain", kinds, frozen)
        if plain == optimised:
            raise
        log.warning("%s\nTrying again without the passes that fuse ops.", summary(failure))
        note = f"built without the passes that fuse ops. {summary(failure)}"
    artifact = finish(plain, fewest)
    for module in artifact.manifest.modules:
        artifact = assembly.amended(artifact, replace(module, notes=(*module.notes, note)))
    return artifact


def _extend(old: Artifact, targets: Sequence[Target], options: "Options") -> Artifact:
    from anychip.build.generation import add_step_targets
    from anychip.build.targets import add_targets

    old.verify()  # damage must not be copied into a new file
    pack, targets = Parameters(old, verify=False).get if old.has_weights else None, list(dict.fromkeys(targets))
    new = add_targets(old, targets, pack, reference.stored_calls(old), options)
    return add_step_targets(new, targets, options) if new.manifest.generation else new
