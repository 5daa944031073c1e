"""How a model's arguments and results nest, and what each tensor in them is called."""

import inspect
import itertools
from collections import namedtuple
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from torch.utils._pytree import TreeSpec

from anychip.core.program import Parameter, Tree
from anychip.errors import CompileError
from anychip.frontend.subject import Subject

_Kind = inspect.Parameter
_PLAIN = (type(None), bool, int, float, str)


def constant(value: Any) -> Tree:
    if not isinstance(value, _PLAIN):
        raise CompileError(
            f"A {type(value).__name__} cannot be an argument or a result. Use tensors, numbers or strings."
        )
    return Tree("constant", value)


def nest(spec: TreeSpec, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    children = tuple(nest(child, leaves) for child in spec.children())
    kind, context = spec.type, spec.context
    if kind is namedtuple:
        return Tree("namedtuple", context.__name__, children, tuple(context._fields))
    if issubclass(kind, tuple) and hasattr(kind, "n_fields"):  # what torch.max and its like return
        return Tree("namedtuple", kind.__name__, children, tuple(kind.__match_args__))
    if issubclass(kind, Mapping) or is_dataclass(kind):
        # A dataclass's context lists its filled and then its empty fields, and a defaultdict's also has its factory.
        keys = next((part for part in context if isinstance(part, list)), context)
        if len(keys) != len(children) or not all(isinstance(key, str | int) for key in keys):
            raise CompileError(f"The keys of a {kind.__name__} argument or result must be strings or integers.")
        return Tree("dict", None, children, tuple(keys))
    return Tree("tuple" if issubclass(kind, tuple) else "list", None, children)


def tensor_names(tree: Tree, prefix: str) -> dict[int, str]:
    """The tensors' names, by position: `x` for a tensor itself, `x.0` or `x.key` for one inside."""
    if tree.kind == "tensor":
        return {tree.value: prefix or "output"}
    names: dict[int, str] = {}
    for key, child in zip(tree.keys or itertools.count(), tree.children, strict=False):
        start = f"{prefix}.{key}" if prefix else (key if isinstance(key, str) else f"output.{key}")
        names |= tensor_names(child, start)
    return names


def parameters(call: Tree, forward: inspect.Signature, subject: Subject) -> tuple[Parameter, ...]:
    """A method's parameters.

    `call` is the example's `(args, kwargs)`. Positions follow `forward`, however the example was passed.
    """
    args, kwargs = (
        list(call.children[0].children),
        dict(zip(call.children[1].keys, call.children[1].children, strict=True)),
    )
    found = []
    positional = True
    for name, declared in forward.parameters.items():
        if declared.kind is _Kind.VAR_POSITIONAL:
            found += [Parameter(f"{name}_{position}", tree) for position, tree in enumerate(args)]
            args = []
        elif declared.kind is not _Kind.VAR_KEYWORD:
            positional = positional and declared.kind is not _Kind.KEYWORD_ONLY
            given = args.pop(0) if args else kwargs.pop(name, None)
            default = subject.implied.get(name, declared.default)
            if given is not None:
                optional = name in subject.fills or (given.kind == "constant" and _same(given.value, default))
                found.append(Parameter(name, given, positional, not optional, subject.fills.get(name)))
            elif isinstance(default, _PLAIN):
                found.append(Parameter(name, constant(default), positional, required=False))
            else:
                positional = False
    for key, tree in kwargs.items():
        name = str(key)
        found.append(
            Parameter(name, tree, False, name not in {*subject.fills, *subject.implied}, subject.fills.get(name))
        )
    taken = {parameter.name for parameter in found}
    found += [Parameter(name, constant(v), False, False) for name, v in subject.implied.items() if name not in taken]
    return tuple(found)


def _same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default
