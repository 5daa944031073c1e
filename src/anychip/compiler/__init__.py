"""`anychip.compile`: export, lower for each target, check against PyTorch, and assemble the artifact."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from anychip.artifact import Artifact
from anychip.artifact.manifest import Module
from anychip.compiler.anonymizing import anonymized
from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.kernels.tuning_table import TuningTable
from anychip.targets import HOST, TARGETS, devices, parse_targets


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
    methods: Mapping[str, Any] | Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int | tuple[int, int | None]]] | None = None,
    trust_remote_code: bool = False,
    dump: str | os.PathLike[str] | None = None,
    tuning: str | os.PathLike[str] | TuningTable | None = None,
    generate: bool = True,
    cache: bool = True,
    extensions: Sequence[Any] = (),
    strict: bool = False,
    keep_example: bool = False,
    task: str | None = None,
    revision: str | None = None,
    max_lora_rank: int | None = None,
) -> Artifact:
    """Compile `model` for `targets` ("cpu" by default), and check each one that this machine can run against PyTorch.

    `model` is an `nn.Module`, an `ExportedProgram`, a Hugging Face id or folder, a `.pt2` or `.onnx` file, or
    `file.py:function`.
    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export`, and are inferred for Hugging Face models.
    `methods` names more methods or submodules to compile, each with `(args,)` or `(args, kwargs, dynamic_shapes)`.
    With `methods` and no `args`, `forward` is compiled only if it is among them.
    `shapes` resizes inputs by name, with a number or a `(least, most)` range for each axis.
    `quantize` is "int8", "w8a8", "int4", "fp8", "mxfp4", a `Quantization`, or a dict or a JSON file of its fields.
    `calibration` is a text file, a folder of images, an .npz file, a list of texts, or a list of example inputs.
    Given an artifact or an `.anychip` file, it adds `targets` to it. `dump` is a folder for the IR after each pass.
    `tuning` is what `anychip.tune` returned or saved.
    `generate=False` leaves out a language model's code for `LLM`, and an encoder's for packed texts.
    `cache=False` neither reads nor writes the results of other compiles.
    `extensions` are passes and operators from `anychip.extend`, or Python files that list them in `EXTENSIONS`.
    `strict=True` raises an error where the compile would fall back to slower code, or leave something out.
    `keep_example=True` lets the file's reference hold the example's own values, in place of made-up ones.
    `task` and `revision` choose the head and the commit of a Hugging Face model, as in transformers.
    `max_lora_rank` makes room for LoRA adapters of up to that rank, which `LLM` loads and each request chooses.
    """
    given = {name: value for name, value in locals().items() if name != "model"}
    _require("iree.compiler")
    from anychip.compiler import customization, generation, packing, stages
    from anychip.compiler.caching.model_cache import recalled
    from anychip.compiler.options import Options

    options = Options.of(**given)
    if isinstance(model, Artifact) or (isinstance(model, str | os.PathLike) and Path(model).suffix == ".anychip"):
        if options.changes_model:
            raise CompileError(
                "A file has its model, methods, inputs, dtype, quantization and room for adapters fixed. To change"
                " them, compile the original."
            )
        old = Artifact.open(model)
        tuned = [name for name in old.targets if any(record.target == name for record in options.tuning.records)]
        added = parse_targets([*options.targets, *tuned], *old.arithmetic) if options.targets or tuned else ()
        again = [TARGETS[module.target] for module in devices.stale(old) if module.target in TARGETS]
        return anonymized(customization.extend(old, [*again, *added], options))

    _require("torch", "torch_mlir")
    options = replace(options, targets=options.targets or (HOST,))

    def make() -> Artifact:
        from anychip import models

        hub = options.trust_remote_code, options.revision, options.task
        subjects = models.resolve(model, options.methods, options.shapes, *hub)
        subjects = generation.with_encoders(subjects, options.strict) if options.generate else subjects
        decompositions = options.extensions.decompositions()
        private = any(each.args is not None or each.kwargs for each in options.methods.values())
        keep = options.keep_example or not (private or _brings_example(model))
        subjects = [replace(each, decompositions=decompositions) for each in subjects]
        create = partial(stages.create, options=options, keep_example=keep)
        whole = partial(generation.encoders_optional, create, strict=options.strict)
        made = packing.with_packing(whole, subjects, options.strict) if options.generate else whole(subjects)
        return anonymized(customization.recorded(made, options))

    return recalled(model, options, make)


def _brings_example(model: Any) -> bool:
    """Whether the model has its own example, as a factory or an exported program does.

    For any other model, one that is not given is made up.
    """
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    return ".py:" in name or name.endswith(".pt2") or hasattr(model, "example_inputs")


def rebuild(old: Artifact, modules: Sequence[Module]) -> Artifact:
    """The same artifact, with new code in place of `modules`."""
    from anychip.compiler import customization
    from anychip.compiler.options import Options

    return customization.extend(old, [TARGETS[module.target] for module in modules], Options())


def _require(*packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise CompileError(f"Compiling needs {', '.join(missing)}. In anychip's folder, run: pip install '.[compile]'")
