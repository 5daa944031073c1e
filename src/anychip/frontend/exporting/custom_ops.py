"""Trace a user's op as its definition, and mark those results so that a kernel can take their place."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from anychip.ops.custom import CustomCall


@functools.cache
def _marker(count: int) -> Any:
    """`anychip.custom` for so many results. PyTorch needs an overload for each number."""

    def copies(*operands: Any) -> Any:
        results = tuple(x.clone(memory_format=torch.contiguous_format) for x in operands[:count])
        return results if count > 1 else results[0]

    name, operands = f"anychip::custom.results{count}", "".join(f"Tensor result{n}, " for n in range(count))
    torch.library.define(name, f"({operands}Tensor[] tensors, str call) -> ({', '.join(['Tensor'] * count)})")
    torch.library.impl(name, "default", copies)
    torch.library.register_fake(name, copies)
    return named(name)


def named(name: str) -> Any:
    """A file that is run twice, for its extensions and for its model, defines its ops anew."""
    space, _, rest = name.partition("::")
    op, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), op), overload or "default")


def called(exported: ExportedProgram) -> set[Any]:
    graphs = [each.graph for each in exported.graph_module.modules() if isinstance(each, fx.GraphModule)]
    return {node.target for graph in graphs for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)}


def expansion(op: Any, definition: Callable[..., Any], marked: bool) -> Callable[..., Any]:
    parameters = op._schema.arguments
    marker = _marker(len(op._schema.returns)) if marked else None
    defaults = {each.name: each.default_value for each in parameters if each.has_default_value()}

    def expand(*args: Any, **kwargs: Any) -> Any:
        given = {each.name: each.default_value for each in parameters}
        given |= dict(zip(given, args, strict=False)) | kwargs
        by_name = {each.name: given[each.name] for each in parameters if each.kwarg_only}
        results = definition(*(value for name, value in given.items() if name not in by_name), **by_name)
        if marker is None:
            return results
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        constants = {name: value for name, value in given.items() if name not in tensors}
        try:
            texts = {name: json.dumps(value) for name, value in constants.items()}
        except TypeError:  # a dynamic size, or a list of tensors, which a kernel could not be given
            return results
        optional = tuple(name for name in defaults if name in tensors or texts[name] != json.dumps(defaults[name]))
        call = json.dumps(CustomCall(op.name(), list(tensors), constants, optional))
        return marker(*[results] if isinstance(results, Tensor) else results, list(tensors.values()), call)

    return expand
