"""A formula in dynamic sizes, as nodes that compute it."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx

from anychip.frontend.fx.editing import Editor
from anychip.frontend.fx.symbols import expression_of

_OPERATORS: dict[str, Any] = {
    **{"Add": operator.add, "Mul": operator.mul, "Max": torch.sym_max, "Min": torch.sym_min},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    **{"Equality": operator.eq, "Unequality": operator.ne, "Or": operator.or_, "And": operator.and_},
    **{"LessThan": operator.le, "StrictLessThan": operator.lt},
    **{"GreaterThan": operator.ge, "StrictGreaterThan": operator.gt},
}


def size_before(user: fx.Node, size: Any) -> Any:
    """A size as a number, or as a node before `user`. It is `None` if no earlier node tells it."""
    return formula_before(user, expression_of(size))


def formula_before(user: fx.Node, expression: Any) -> Any:
    """The same for one of SymPy's expressions, which may be a condition."""
    if expression.is_Integer:
        return int(expression)
    places: dict[Any, tuple[fx.Node, int | None]] = {}
    for node in user.graph.nodes:
        if node is user:
            break
        if isinstance(value := node.meta.get("val"), Tensor):
            for axis, extent in enumerate(value.shape):
                places.setdefault(expression_of(extent), (node, axis))
        elif isinstance(value, torch.SymInt):
            places.setdefault(expression_of(value), (node, None))
    return _computed(Editor(user), expression, places)


def _computed(edit: Editor, expression: Any, places: dict[Any, tuple[fx.Node, int | None]]) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression in places:
        node, axis = places[expression]
        return node if axis is None else edit(torch.ops.aten.sym_size.int, node, axis)
    if (function := _OPERATORS.get(type(expression).__name__)) is None:
        return None
    operands = [_computed(edit, each, places) for each in expression.args]
    return None if None in operands else functools.reduce(functools.partial(edit, function), operands)
