"""Python numbers: constants, and arithmetic on dynamic sizes that torch-mlir 20261001's importer lacks."""

import ctypes
import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import CeilToInt, FloatTrueDiv, FloorToInt, RoundToInt, ToFloat, TruncToInt

from anychip.frontend.decompositions.registry import aten
from anychip.frontend.fx.symbols import Symbols, expression_of

_Emit = Callable[..., fx.Node]
_WHOLE = {torch.sym_min: torch.ops.prim.min.int, torch.sym_max: torch.ops.prim.max.int}
_ROUNDINGS: dict[Any, Any] = {math.trunc: TruncToInt, torch.sym_int: TruncToInt, round: RoundToInt}
_ROUNDINGS |= {math.ceil: CeilToInt, math.floor: FloorToInt}
_BITS = 40  # that any size has at most
_NEAR = 2**-46  # a factor such as `1 - 0.9` is some last bits away from its fraction


def _is_whole(x: Any) -> bool:
    return isinstance(x.meta.get("val") if isinstance(x, fx.Node) else x, int | torch.SymInt)


def _replacement(emit: _Emit, node: Any) -> Any:
    target, args, value = node.target, node.args, node.meta.get("val")
    whole = all(map(_is_whole, args))
    if target in (torch.sym_min, torch.sym_max) and whole:
        return emit(_WHOLE[target], *args)
    if target is operator.le and isinstance(args[1], int) and args[1] > sys.maxsize:  # export's bound on a selection
        return emit(target, args[0], sys.maxsize)
    if target is operator.mod and whole:
        return emit(operator.sub, args[0], emit(operator.mul, emit(operator.floordiv, *args), args[1]))
    if target is operator.pow and whole and isinstance(args[1], int) and args[1] > 0:
        result = args[0]
        for _ in range(args[1] - 1):
            result = emit(operator.mul, result, args[0])
        return result
    if target is torch.sym_sqrt or (target is operator.pow and args[1] in (0.5, -0.5)):
        size = args[0].args[0] if args[0].target is aten.Float.Scalar else args[0]
        if _is_whole(size):
            root = emit(aten.sqrt.int, size)
            return emit(operator.truediv, 1.0, root) if -0.5 in args[1:] else root
    if target in (operator.or_, operator.and_, torch.sym_not) and isinstance(value, torch.SymBool):
        one = next(arg for arg in args if isinstance(arg, fx.Node)).meta["val"].node.wrap_int(1)
        bits = [emit(aten.Int.bool, x, like=torch.SymInt(one)) if isinstance(x, fx.Node) else int(x) for x in args]
        if target is torch.sym_not:
            return emit(operator.eq, *bits, 0)
        return emit(operator.gt, emit(operator.add, *bits, like=torch.SymInt(one)), int(target is operator.and_))
    if target is torch.sym_ite and isinstance(value, torch.SymInt) and args[1:] == (1, 0):
        return emit(aten.Int.bool, args[0])
    if target in (aten.item.default, aten._local_scalar_dense.default) and isinstance(value, torch.SymBool):
        return emit(aten.Bool.Tensor, *args)
    if target is operator.neg and whole:
        return emit(operator.sub, 0, *args)
    if target is torch.sym_sum:
        result, *others = args[0] if isinstance(args[0], list | tuple) else args
        for other in others:
            result = emit(operator.add, result, other)
        return result
    if target is torch.sym_float:
        return emit(aten.Float.Scalar, *args)
    if target in _ROUNDINGS and isinstance(value, torch.SymInt):
        if _is_whole(args[0]):
            return args[0]
        return _rounded(emit, target, args[0])
    return None


def _rounded(emit: _Emit, how: Any, x: fx.Node) -> Any:
    """Round a Python number, in integers if possible, since compiled code may hold a Python float in f32."""

    def apply(target: Any, *args: Any) -> Any:
        value = target(*fx.map_arg(args, lambda node: node.meta["val"]))
        symbolic = any(isinstance(arg, fx.Node) for arg in args)
        return emit(_WHOLE.get(target, target), *args, like=value) if symbolic else value

    def ceiling(factor: int) -> Any:
        if ratio is None:
            product = apply(operator.mul, x, float(factor))
            return emit(aten.ceil.float, product, like=math.ceil(product.meta["val"]))
        return apply(operator.sub, 0, apply(operator.floordiv, apply(operator.mul, ratio[0], -factor), ratio[1]))

    if product := _as_product(x):
        return _rounded_product(lambda target, *args: emit(_WHOLE.get(target, target), *args), how, *product)
    ratio = _ratio(apply, x)
    if how is round and ratio is None:  # a root is never a tie
        return apply(operator.floordiv, ceiling(2), 2)
    if how is round and ratio is not None:
        above, below = apply(operator.add, apply(operator.mul, ratio[0], 2), ratio[1]), apply(operator.mul, ratio[1], 2)
        # A tie goes to the even number, and only an odd tie leaves a remainder of just `below`.
        up, pairs = apply(operator.floordiv, above, below), apply(operator.mul, below, 2)
        later, earlier = (
            apply(operator.floordiv, apply(operator.sub, apply(operator.sub, above, below), n), pairs) for n in (0, 1)
        )
        return apply(operator.sub, up, apply(operator.sub, later, earlier))
    up, down = ceiling(1), apply(operator.sub, 0, ceiling(-1))
    if how in (math.floor, math.ceil):
        return down if how is math.floor else up
    return apply(operator.add, apply(torch.sym_max, down, 0), apply(torch.sym_min, up, 0))


def _as_product(x: Any) -> tuple[fx.Node, Fraction] | None:
    """A size and a factor, if `x` is their product, rounded once, and the factor is next to a simple fraction."""
    if x.target is not operator.mul and not (x.target is operator.truediv and isinstance(x.args[0], fx.Node)):
        return None
    size, number = x.args if isinstance(x.args[0], fx.Node) else x.args[::-1]
    size = size.args[0] if size.target is aten.Float.Scalar else size
    if not (_is_whole(size) and isinstance(number, float) and 0 < number < math.inf):
        return None
    factor = Fraction(number) if x.target is operator.mul else 1 / Fraction(number)
    if abs(_simple(factor) / factor - 1) > _NEAR:
        return None
    return (size, factor) if statically_known_true(size.meta["val"] >= 0) else None


def _fraction(x: float | Fraction) -> Fraction:
    return Fraction(x).limit_denominator(1 << 16)


def _simple(factor: Fraction) -> Fraction:
    """A factor with the few bits of an f32 is kept, since Python's product with it is exact."""
    return factor if factor.numerator < 1 << 24 and factor.denominator < 1 << _BITS else _fraction(factor)


def _rounded_product(emit: _Emit, how: Any, size: fx.Node, factor: Fraction) -> fx.Node:
    """Python's very result, which for `int(90 * 0.7)` is 62.

    It can differ from the fraction's only where that gives a whole number, and then the number's leading bits decide.
    """

    def exceeds(x: Any, bound: Any) -> fx.Node:
        return emit(torch.sym_min, emit(torch.sym_max, emit(operator.sub, x, bound), 0), 1)

    if how is round:  # a tie goes to the even number
        low, high = (_rounded_product(emit, way, size, 2 * factor) for way in (math.floor, math.ceil))
        quarters = emit(operator.add, low, high)  # 2, 6, 10 and so on at the ties
        return emit(operator.add, *(emit(operator.floordiv, emit(operator.add, quarters, n), 8) for n in (2, 5)))
    fraction, is_ceiling = _simple(factor), how is math.ceil
    scaled = emit(operator.mul, size, fraction.numerator)
    down, up = (
        emit(operator.floordiv, emit(operator.add, scaled, n), fraction.denominator)
        for n in (0, fraction.denominator - 1)
    )
    error = (factor / fraction - 1) * (1 if is_ceiling else -1) * 2**53  # in halves of a last bit
    if error <= Fraction(1, 2):
        return up if is_ceiling else down
    leading = down  # is doubled until it has `_BITS` bits. Below a power of two, the last bit is worth half.
    for shift in (32, 16, 8, 4, 2, 1):
        fits = exceeds((1 << (_BITS - shift)) + (not is_ceiling), leading)
        leading = emit(operator.mul, leading, emit(operator.add, emit(operator.mul, fits, (1 << shift) - 1), 1))
    is_whole = emit(operator.add, emit(operator.sub, down, up), 1)
    moves = emit(operator.mul, is_whole, exceeds(leading, math.floor(2 ** (_BITS - 1) / error)))
    return emit(operator.add, up, moves) if is_ceiling else emit(operator.sub, down, moves)


def _ratio(apply: _Emit, x: Any) -> tuple[Any, Any] | None:
    """A whole numerator and denominator."""
    if _is_whole(x):
        return x, 1
    if not isinstance(x, fx.Node):
        return _fraction(x).as_integer_ratio()
    if x.target is aten.Float.Scalar:
        return _ratio(apply, x.args[0])
    if x.target not in (operator.mul, operator.truediv, operator.add, operator.sub):
        return None
    left, right = (_ratio(apply, arg) for arg in x.args)
    if left is None or right is None:
        return None
    times, (a, b), (c, d) = partial(apply, operator.mul), left, right[:: -1 if x.target is operator.truediv else 1]
    sums = x.target in (operator.add, operator.sub)
    return apply(x.target, times(a, d), times(c, b)) if sums else times(a, c), times(b, d)


def _require_exact(symbols: Symbols, rounding: Any, new: fx.Node) -> None:
    """Refuse a size for which Python's floats give another result. So too for export's formula, which shapes have."""
    if (exported := expression_of(rounding.meta["val"])) != (ours := expression_of(new.meta["val"])):
        if not _is_whole(rounding.args[0]):
            symbols.require_exact(_ROUNDINGS[rounding.target](_in_order(rounding.args[0])), ours)
        symbols.require_exact(exported, ours)


def _in_order(x: Any) -> Any:
    """A float's formula, with each step apart. SymPy would make `n * 0.7 * 0.7` one product, which rounds otherwise."""
    if not isinstance(x, fx.Node):
        return sympy.sympify(x)
    if _is_whole(x) or x.target not in (operator.mul, operator.truediv, operator.add, operator.sub):
        return expression_of(x.meta["val"])
    left, right = map(_in_order, x.args)
    return FloatTrueDiv(left, right) if x.target is operator.truediv else ToFloat(x.target(left, right))


def _round_constants(node: fx.Node) -> None:
    """Round a node's Python floats to f32.

    IREE 3.14 narrows an f64 constant towards zero, after which `x == 0.1` never holds.
    """
    values = [other.meta.get("val") for other in (node, *node.all_input_nodes)]
    types = {value.dtype for value in values if isinstance(value, torch.Tensor)}
    if types and torch.float64 not in types:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: ctypes.c_float(x).value if isinstance(x, float) else x
        )


def legalise_scalars(graph: fx.Graph, symbols: Symbols) -> None:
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
            if node.target in _ROUNDINGS:
                _require_exact(symbols, node, new)
