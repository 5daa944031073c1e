"""Trace a user's op as its fallback, and mark that result so that a kernel can take its place."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

torch.library.define("anychip::custom", "(Tensor result, Tensor[] tensors, str call) -> Tensor")
torch.library.register_fake("anychip::custom", lambda result, *_: result.new_empty(result.shape))
torch.library.impl("anychip::custom", "default", lambda result, *_: result.clone())


def named(name: str) -> Any:
    """A file that is run twice, for its extensions and for its model, defines its ops anew."""
    space, _, rest = name.partition("::")
    op, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), op), overload or "default")


def called(exported: ExportedProgram) -> set[Any]:
    graphs = [each.graph for each in exported.graph_module.modules() if isinstance(each, fx.GraphModule)]
    return {node.target for graph in graphs for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)}


def expansion(op: Any, fallback: Callable[..., Tensor], marked: bool) -> Callable[..., Tensor]:
    parameters = op._schema.arguments

    def expand(*args: Any, **kwargs: Any) -> Tensor:
        given = {each.name: each.default_value for each in parameters}
        given |= dict(zip(given, args, strict=False)) | kwargs
        by_name = {each.name: given[each.name] for each in parameters if each.kwarg_only}
        result = fallback(*(value for name, value in given.items() if name not in by_name), **by_name)
        if not marked:
            return result
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        try:
            call = json.dumps([op.name(), list(tensors), {k: v for k, v in given.items() if k not in tensors}])
        except TypeError:  # a dynamic size, or a list of tensors, which a kernel could not be given
            return result
        return torch.ops.anychip.custom(result, list(tensors.values()), call)  # type: ignore[no-any-return]

    return expand
