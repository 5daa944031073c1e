"""Whatever a user calls a model, as a module with example inputs and dynamic dimensions."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from anychip.errors import CompileError
from anychip.frontend.isolation import in_eval_mode
from anychip.frontend.subject import Subject
from anychip.models import onnx
from anychip.models.reshaping import Shapes, reshape
from anychip.support.scripts import running

_KINDS = (
    "an nn.Module, an ExportedProgram, a Hugging Face id or folder, a .pt2, .onnx or .anychip file, or file.py:function"
)


def resolve(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    shapes: Shapes | None,
    remote_code: bool,
    revision: str | None = None,
    task: str | None = None,
) -> Subject:
    check_choices(model, revision, task)
    name = type(model).__name__
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        if script := re.fullmatch(r"(.+\.py):(\w+)", name):
            model, *example = _call_factory(Path(script[1]), script[2])
            given = (args, kwargs, dynamic_shapes)
            args, kwargs, dynamic_shapes = (
                ours if ours is not None else its for ours, its in zip(given, example, strict=True)
            )
        else:
            model = _open(name, remote_code, revision, task)
        name = Path(name).name if Path(name.partition(".py:")[0]).exists() or script else name
    if not isinstance(model, nn.Module | ExportedProgram | Path):
        raise CompileError(f"Cannot compile a {type(model).__name__}. A model is {_KINDS}.")
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    if isinstance(model, Path):
        return onnx.subject(model, name, args, kwargs or {}, dynamic_shapes, shapes)
    if isinstance(model, ExportedProgram):
        # Its own example has the structure, and the order of keywords, that it was traced with.
        args, kwargs = model.example_inputs or (args, kwargs)
    else:
        model = in_eval_mode(model)
    subject = Subject(name, model, args, dict(kwargs or {}), dynamic_shapes)
    if is_transformers(model):
        from anychip.models.huggingface.subject import complete

        return complete(subject, shapes)
    return reshape(subject, shapes) if shapes else subject


def check_choices(model: Any, revision: str | None, task: str | None) -> None:
    """They choose among what a Hugging Face id or folder holds."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    on_hub = name is not None and not Path(name.partition(".py:")[0]).exists() and ".py:" not in name
    if revision is not None and not (isinstance(revision, str) and revision.strip()):
        raise CompileError(f"A revision is the name of a branch, a tag or a commit, not {revision!r}.")
    if revision is not None and not on_hub:
        raise CompileError("A revision is for a Hugging Face id, not for a folder, a file or a module. Leave it out.")
    if task is not None and not on_hub and not (name and Path(name).is_dir()):
        raise CompileError("A task is for a Hugging Face id or folder, not for a file or a module. Leave it out.")


def is_transformers(model: Any) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(model, transformers.PreTrainedModel)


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


def _call_factory(path: Path, function: str) -> tuple[Any, Any, Any, Any]:
    """The function returns `(module, args)`, which `kwargs` and `dynamic_shapes` may follow."""
    with running(path, f"{path}:{function}") as script:
        made = getattr(script, function)()
    parts = list(made) if isinstance(made, tuple | list) else [made]
    if not 1 <= len(parts) <= 4:
        raise CompileError(f"{path}:{function} must return (module, args), which kwargs and dynamic_shapes may follow.")
    module, args, kwargs, dynamic_shapes = [*parts, None, None, None][:4]
    return module, args, kwargs, dynamic_shapes
