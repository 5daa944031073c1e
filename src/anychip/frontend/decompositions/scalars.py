"""Python numbers: constants, and arithmetic on dynamic sizes that torch-mlir 20261001's importer lacks."""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from anychip.frontend.decompositions.registry import aten

_Emit = Callable[..., fx.Node]


def _is_whole(x: Any) -> bool:
    return isinstance(x.meta.get("val") if isinstance(x, fx.Node) else x, int | torch.SymInt)


def _replacement(emit: _Emit, node: Any) -> Any:
    target, args, value = node.target, node.args, node.meta.get("val")
    whole = all(map(_is_whole, args))
    if target in (torch.sym_min, torch.sym_max) and whole:
        return emit((torch.ops.prim.min if target is torch.sym_min else torch.ops.prim.max).int, *args)
    if target is operator.mod and whole:
        return emit(operator.sub, args[0], emit(operator.mul, emit(operator.floordiv, *args), args[1]))
    if target is operator.pow and whole and isinstance(args[1], int) and args[1] > 0:
        result = args[0]
        for _ in range(args[1] - 1):
            result = emit(operator.mul, result, args[0])
        return result
    if target is torch.sym_sum:
        result, *others = args[0] if isinstance(args[0], list | tuple) else args
        for other in others:
            result = emit(operator.add, result, other)
        return result
    if target is torch.sym_float:
        return emit(aten.Float.Scalar, *args)
    if target in (math.trunc, torch.sym_int, math.ceil, math.floor) and isinstance(value, torch.SymInt):
        if whole:
            return args[0]
        if target is math.floor:
            negated = emit(operator.mul, args[0], -1.0, like=args[0].meta["val"])
            return emit(operator.sub, 0, emit(aten.ceil.float, negated))
        return emit(aten.ceil.float if target is math.ceil else aten.Int.float, *args)
    return None


def _round_constants(node: fx.Node) -> None:
    """IREE 3.14 narrows an f64 constant towards zero, after which `x == 0.1` never holds."""
    values = [other.meta.get("val") for other in (node, *node.all_input_nodes)]
    types = {value.dtype for value in values if isinstance(value, torch.Tensor)}
    if types and torch.float64 not in types:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: ctypes.c_float(x).value if isinstance(x, float) else x
        )


def legalise_scalars(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        _round_constants(node)

        def emit(target: Any, *args: Any, like: Any = None, node: fx.Node = node) -> fx.Node:
            """The importer reads only the type of a scalar's value."""
            with graph.inserting_before(node):
                new = graph.call_function(target, args)
            new.meta = node.meta if like is None else node.meta | {"val": like}
            return new

        if node.op == "call_function" and (new := _replacement(emit, node)) is not None:
            node.replace_all_uses_with(new)
