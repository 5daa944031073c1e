"""`anychip.compile`: export, lower for each target, check against PyTorch, and assemble the artifact."""

import os
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from anychip.artifact import Artifact
from anychip.artifact.manifest import Module
from anychip.compiler.anonymizing import anonymized
from anychip.compiler.model_cache import recalled
from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.kernels.table import Table
from anychip.runtime.executor import stale
from anychip.targets import TARGETS, parse_targets
from anychip.weights.schemes import Quantization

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
    strict: bool = False,
    keep_example: bool = False,
    task: str | None = None,
    revision: str | None = None,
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
    `strict=True` raises an error where the compile would fall back to slower code, or leave something out.
    `keep_example=True` lets the file's reference hold the example's own values, in place of made-up ones.
    `task` and `revision` choose the head and the commit of a Hugging Face model, as in transformers.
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
    from anychip.compiler import customization, stages
    from anychip.compiler.extensions import Extensions
    from anychip.compiler.targets import Options

    options = Options(folder, table, cache, Extensions.of(extensions), strict)
    if isinstance(model, Artifact) or (isinstance(model, str | os.PathLike) and Path(model).suffix == ".anychip"):
        if any(option is not None for option in (args, kwargs, dynamic_shapes, shapes, dtype, recipe, task, revision)):
            raise CompileError(
                "A file has its model, inputs, dtype and quantization fixed. To change them, compile the original."
            )
        old = Artifact.open(model)
        tuned = [name for name in old.targets if any(record.target == name for record in table.records)]
        names = [*(names or ()), *tuned]
        added = parse_targets(names, *old.main.program.arithmetic) if names else ()
        again = [TARGETS[module.target] for module in stale(old) if module.target in TARGETS]
        return anonymized(customization.extend(old, [*again, *added], options))

    _require("torch", "torch_mlir")
    short, names = name and _DTYPES[name], names or ["cpu"]

    def make() -> Artifact:
        from anychip import models

        subject = models.resolve(model, args, kwargs, dynamic_shapes, shapes, trust_remote_code, revision, task)
        subject = replace(subject, decompositions=options.extensions.decompositions())
        keep = keep_example or not (args is not None or kwargs or _brings_example(model))
        made = stages.create(subject, short, names, options, recipe, calibration, generate, keep)
        return anonymized(customization.recorded(made, options))

    in_python = trust_remote_code or extensions or any(each is not None for each in (args, kwargs, dynamic_shapes))
    if not cache or folder or in_python:
        return make()
    plain = short, names, repr(shapes), repr(recipe), repr(table.records), generate, strict, keep_example, repr(task)
    return recalled(model, calibration, parse_targets(names), plain, make, revision)


def _brings_example(model: Any) -> bool:
    """A factory or an exported program does. For any other model, one that is not given is made up."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    return ".py:" in name or name.endswith(".pt2") or hasattr(model, "example_inputs")


def rebuild(old: Artifact, modules: Sequence[Module]) -> Artifact:
    """The same artifact, with new code in place of `modules`."""
    from anychip.compiler import customization
    from anychip.compiler.targets import Options

    return customization.extend(old, [TARGETS[module.target] for module in modules], Options(None, Table()))


def _require(*packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise CompileError(f"Compiling needs {', '.join(missing)}. In anychip's folder, run: pip install '.[compile]'")
