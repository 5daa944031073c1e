"""Turn whatever a user calls a model into a module with example inputs and dynamic dimensions."""

import inspect
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from anychip.core.methods import FORWARD, Example, parse_methods
from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.frontend.module.copying import in_eval_mode, private_copy
from anychip.frontend.module.methods import function_of
from anychip.frontend.subject import Subject
from anychip.models import onnx
from anychip.models.huggingface import expert_layers, is_transformers
from anychip.models.reshaping import Shapes, reshape
from anychip.support.scripts import running

_KINDS = (
    "an nn.Module, an ExportedProgram, a Hugging Face id or folder, a .pt2, .onnx or .anychip file, or file.py:function"
)
_FACTORY_KEYS = ("model", *Example._fields, "methods")


def resolve(
    model: Any,
    methods: Mapping[str, Example] | None = None,
    shapes: Shapes | None = None,
    remote_code: bool = False,
    revision: str | None = None,
    task: str | None = None,
) -> list[Subject]:
    """A `Subject` for each of `methods`, or else for `forward`.

    They add to those that a factory gives, and amend them.
    """
    check_choices(model, revision, task)
    name, methods = type(model).__name__, dict(methods or {})
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        if script := re.fullmatch(r"(.+\.py):(\w+)", name):
            model, its = _call_factory(Path(script[1]), script[2])
            methods = its | {method: _amended(its.get(method, Example()), ours) for method, ours in methods.items()}
        else:
            model = _open(name, remote_code, revision, task)
        name = Path(name).name if Path(name.partition(".py:")[0]).exists() or script else name
    if not isinstance(model, nn.Module | ExportedProgram | Path):
        raise CompileError(f"Cannot compile a {type(model).__name__}. A model is {_KINDS}.")
    examples = {method: _normal(methods[method]) for method in sorted(methods, key=lambda each: each != FORWARD)}
    examples = examples or {FORWARD: _normal(Example())}
    if isinstance(model, nn.Module):
        return _of_module(name, in_eval_mode(model), examples, shapes or {})
    if others := [method for method in examples if method != FORWARD]:
        raise CompileError(f"{name} is a graph, which has no method {others[0]}. Compile the nn.Module.")
    args, kwargs, dynamic_shapes = examples[FORWARD]
    if isinstance(model, Path):
        return [onnx.subject(model, name, args, kwargs, dynamic_shapes, shapes)]
    if shapes:
        raise CompileError("An ExportedProgram has its shapes fixed. Export it again with other dynamic_shapes.")
    # Its own example has the structure, and the order of keywords, that it was traced with.
    args, kwargs = model.example_inputs or (args, kwargs)
    return [Subject(name, model, args, dict(kwargs or {}), dynamic_shapes)]


def _amended(example: Example, changes: Example) -> Example:
    return Example._make(old if new is None else new for old, new in zip(example, changes, strict=True))


def _normal(example: Example) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    args, kwargs, dynamic_shapes = example
    if isinstance(args, Mapping) and kwargs is None:
        return (), dict(args), dynamic_shapes
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    return args, dict(kwargs or {}), dynamic_shapes


def _of_module(name: str, model: nn.Module, examples: Mapping[str, Any], shapes: Shapes) -> list[Subject]:
    """The subjects of a module. A shape is for every method that has an input of its name."""
    parameters = {method: inspect.signature(function_of(model, method)).parameters for method in examples}
    subjects = [replace(Subject(name, model, *example), method=method) for method, example in examples.items()]
    own = [{key: shapes[key] for key in shapes if key in {*parameters[s.method], *s.kwargs}} for s in subjects]
    own[0] |= {key: shapes[key] for key in shapes if all(key not in its for its in own)}  # which `reshape` refuses
    if is_transformers(model):
        from anychip.models.huggingface.subject import complete

        return complete(subjects, own)
    if expert_layers(model):
        from anychip.models.huggingface.moe import use_grouped_products

        use_grouped_products(twin := private_copy(model))
        subjects = [replace(subject, model=twin) for subject in subjects]
    return [reshape(subject, its) if its else subject for subject, its in zip(subjects, own, strict=True)]


def check_choices(model: Any, revision: str | None, task: str | None) -> None:
    """Check `revision` and `task`, which choose among what a Hugging Face id or folder holds."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    on_hub = name is not None and not Path(name.partition(".py:")[0]).exists() and ".py:" not in name
    if revision is not None and not (isinstance(revision, str) and revision.strip()):
        raise CompileError(f"A revision is the name of a branch, a tag or a commit, not {revision!r}.")
    if revision is not None and not on_hub:
        raise CompileError("A revision is for a Hugging Face id, not for a folder, a file or a module. Leave it out.")
    if task is not None and not on_hub and not (name and Path(name).is_dir()):
        raise CompileError("A task is for a Hugging Face id or folder, not for a file or a module. Leave it out.")


def _open(name: str, remote_code: bool, revision: str | None, task: str | None) -> Any:
    """A module, a program, or the path of an ONNX file."""
    path = Path(name)
    if path.suffix.lower() == ".onnx":
        return path
    if path.suffix == ".pt2":
        try:
            return torch.export.load(path)
        except Exception as error:
            raise CompileError(f"Cannot read {name} as a program saved by torch.export.save: {error}") from error
    if path.is_file() or path.suffix == ".py":
        raise CompileError(f"Cannot compile {name}. A model is {_KINDS}.")
    from anychip.models.huggingface import hub

    try:
        return hub.load(name, remote_code, revision, task)
    except CompileError:
        if found := task is None and not path.exists() and hub.onnx_file(name, revision):
            return found
        raise


def _call_factory(path: Path, function: str) -> tuple[Any, dict[str, Example]]:
    """The function returns `(module, args)`, which `kwargs` and `dynamic_shapes` may follow, or those by name."""
    with running(path, f"{path}:{function}") as script:
        made = getattr(script, function)()
    parts = list(made) if isinstance(made, tuple | list) else [made]
    given = dict(made) if isinstance(made, Mapping) else dict(zip(_FACTORY_KEYS, parts, strict=False))
    if len(parts) > 4 or "model" not in given or given.keys() - _FACTORY_KEYS:
        raise CompileError(
            f"{path}:{function} must return (module, args), which kwargs and dynamic_shapes may follow, or a dict of"
            f" {', '.join(_FACTORY_KEYS)}."
        )
    return given["model"], parse_methods(given.get("methods"), Example._make(map(given.get, Example._fields)))
