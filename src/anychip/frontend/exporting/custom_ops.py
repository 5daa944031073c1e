"""Trace a user's op as its definition, and mark those results so that a kernel can take their place."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from anychip.errors import RefusalError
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


class ExpansionMode(TorchFunctionMode):
    """Export traces a definition as it does the model, so one may have in-place steps and constants.

    An op that this does not see, such as one in an `ExportedProgram`, is expanded with the decompositions.
    """

    def __init__(self, expansions: Mapping[str, Callable[..., Any]]):
        super().__init__()
        self._expansions = expansions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        op = func.default if isinstance(func, torch._ops.OpOverloadPacket) and func.overloads() == ["default"] else func
        if not isinstance(op, torch._ops.OpOverload) or op.name() not in self._expansions:
            return func(*args, **kwargs or {})
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor) and not x.is_inference()]
        versions = [x._version for x in tensors]
        with self:  # it may call another op
            results = self._expansions[op.name()](*args, **kwargs or {})
        if versions != [x._version for x in tensors]:
            raise RefusalError(f"The definition of {op.name()} changes an argument. Clone that argument first.")
        # As an op's, they are dense and share no memory with its arguments.
        return pytree.tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), results)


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
