"""Bring example inputs and `dynamic_shapes` into the form that torch.export handles well."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from anychip.core.dtypes import to_torch
from anychip.core.methods import FORWARD
from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.frontend.module.methods import function_of
from anychip.frontend.subject import Axis, Subject


@dataclass(frozen=True)
class Examples:
    """A method's example inputs and dynamic shapes, ready for export."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    axis_names: list[dict[int, str]]  # for each tensor in the flattened arguments
    unrounded: tuple[tuple[Any, ...], dict[str, Any]]  # `args` and `kwargs` in the types that the user gave


def bind(subject: Subject) -> inspect.BoundArguments:
    assert isinstance(subject.model, nn.Module)
    signature, name = inspect.signature(function_of(subject.model, subject.method)), subject.method
    try:
        return signature.bind(*subject.args, **subject.kwargs)
    except TypeError as error:
        way = "anychip.compile(model, args, kwargs)" if name == FORWARD else f"methods={{{name!r}: (args, kwargs)}}"
        raise CompileError(
            f"The example inputs do not fit {type(subject.model).__name__}.{name}({', '.join(signature.parameters)}):"
            f" {error}. Pass them as {way}."
        ) from error


def prepare(subject: Subject, module: nn.Module, dtype: torch.dtype | None) -> Examples:
    args, kwargs = pytree.tree_map(lambda leaf: own_tensor(leaf, None), (subject.args, dict(subject.kwargs)))
    shapes = subject.dynamic_shapes
    if hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection, which knows tensors by identity, or AdditionalInputs
        shapes = shapes.dynamic_shapes(module, subject.args, dict(subject.kwargs))
    axes = _axes_by_tensor(bind(replace(subject, args=args, kwargs=kwargs)), shapes)

    collection, names = torch.export.ShapesCollection(), []

    def lengthen(tensor: Tensor) -> Tensor:
        dynamic = axes.get(id(tensor), {})
        for axis, dim in dynamic.items():
            # Export takes a size of 1 for a constant. The compiled model still accepts it.
            if tensor.shape[axis] == 1 and dim is not Dim.AUTO:
                tensor = torch.cat([tensor] * max(2, getattr(dim, "min_size", None) or 0), axis)
        axes[id(tensor)] = dynamic
        return tensor

    def finish(tensor: Any) -> Any:
        dynamic, tensor = axes[id(tensor)], own_tensor(tensor, dtype)
        collection[tensor] = {axis: _for_export(dim) for axis, dim in dynamic.items()}
        names.append({axis: name for axis, dim in dynamic.items() if (name := _name(dim))})
        return tensor

    unrounded = pytree.tree_map_only(Tensor, lengthen, (args, kwargs))
    args, kwargs = pytree.tree_map_only(Tensor, finish, unrounded)
    return Examples(args, kwargs, collection if any(axes.values()) else None, names, unrounded)


def retyped(example: Examples, dtypes: Sequence[torch.dtype]) -> Examples:
    """The example with its tensors in these types, each rounded from what the user gave."""
    wanted = iter(dtypes)
    args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: own_tensor(tensor, next(wanted)), example.unrounded)
    return replace(example, args=args, kwargs=kwargs)


def own_tensor(leaf: Any, dtype: torch.dtype | None) -> Any:
    """A dense copy on the CPU. Export would take one tensor that is passed twice for a single input."""
    if isinstance(leaf, np.ndarray):
        leaf = to_torch(leaf.copy())
    if not isinstance(leaf, Tensor):
        return leaf
    wanted = dtype if dtype and leaf.is_floating_point() else leaf.dtype
    zeros = torch.zeros(leaf.shape, dtype=wanted)
    return zeros if leaf.is_meta else zeros.copy_(leaf.detach())


def _axes_by_tensor(bound: inspect.BoundArguments, shapes: Any) -> dict[int, dict[int, Any]]:
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        spread = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        arguments |= value if spread and not (isinstance(shapes, Mapping) and name in shapes) else {name: value}
    found: dict[int, dict[int, Any]] = {}
    _walk(arguments if isinstance(shapes, Mapping) else list(arguments.values()), shapes, "dynamic_shapes", found)
    return found


def _walk(value: Any, spec: Any, path: str, found: dict[int, dict[int, Any]]) -> None:
    if spec is None:
        return
    if isinstance(value, Tensor) and isinstance(spec, Mapping | tuple | list):
        axes = dict(spec) if isinstance(spec, Mapping) else dict(enumerate(spec))
        if not all(isinstance(axis, int) and -value.ndim <= axis < value.ndim for axis in axes):
            raise CompileError(f"{path} names the axes {list(axes)}, but that input has shape {list(value.shape)}.")
        static = (type(None), int)
        found[id(value)] = {
            axis % value.ndim: dim
            for axis, dim in axes.items()
            if not isinstance(dim, static) and dim is not Dim.STATIC
        }
    elif isinstance(value, Mapping) and isinstance(spec, Mapping):
        for key in spec:
            if key not in value:
                raise CompileError(f"{path} names {key!r}, but the inputs there are {', '.join(map(str, value))}.")
            _walk(value[key], spec[key], f"{path}[{key!r}]", found)
    elif isinstance(spec, tuple | list) and len(children := _children(value)) == len(spec):
        for position, (child, child_spec) in enumerate(zip(children, spec, strict=True)):
            _walk(child, child_spec, f"{path}[{position}]", found)
    else:
        raise CompileError(
            f"{path} does not have the structure of the example inputs. Give it as for torch.export, with a dict of"
            " axes for each tensor, such as {'x': {0: torch.export.Dim('batch')}}. Only tensors can be dynamic."
        )


def _children(value: Any) -> list[Any]:
    return pytree.tree_leaves(value, is_leaf=lambda node: node is not value)


def _for_export(dim: Any) -> Any:
    if not isinstance(dim, Axis):
        return dim
    if dim.may_be_fixed:
        return Dim.AUTO
    return Dim.DYNAMIC(min=dim.min_size, max=dim.max_size) if dim.min_size or dim.max_size else Dim.DYNAMIC


def _name(dim: Any) -> str | None:
    if isinstance(dim, Axis):
        return dim.name
    name = getattr(dim, "__name__", "")
    return name if name.isidentifier() else None
