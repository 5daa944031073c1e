"""GELU and SiLU, written out in any order, become the one op that a linear layer or a convolution can take in.

An expression in one tensor is brought to a normal form: a sum of terms, each a power of that tensor times at most one
function of a polynomial in it. Only the constants are compared loosely, to the digits that models write them with.
"""

import math
from typing import Any

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import CASTS, uniform
from anychip.lowering.ir.rewriter import Builder, rewrites

_Polynomial = tuple[tuple[int, float], ...]  # powers and their coefficients
_Function = tuple[str, _Polynomial] | None
_Sum = dict[tuple[int, _Function], float]

_FUNCTIONS = ("aten.tanh", "aten.erf", "aten.sigmoid")
_ROOT = math.sqrt(2 / math.pi)
_FORMS: dict[str, _Sum] = {
    "gelu": {(1, None): 0.5, (1, ("aten.erf", ((1, math.sqrt(0.5)),))): 0.5},
    "gelu_tanh": {(1, None): 0.5, (1, ("aten.tanh", ((1, _ROOT), (3, 0.044715 * _ROOT)))): 0.5},
    "silu": {(1, ("aten.sigmoid", ((1, 1.0),))): 1.0},
    "quick_gelu": {(1, ("aten.sigmoid", ((1, 1.702),))): 1.0},
}
_DIGITS = 1e-5
_LARGEST = 40  # values in an expression


@rewrites("aten.mul.Tensor", "aten.mul.Scalar")
def name_activations(op: Op, b: Builder) -> Value | None:
    if op.result.dtype not in ("f32", "f16", "bf16"):  # f64 could tell the constants apart
        return None
    expression = _Expression(op)
    found = expression.read(op.result)
    name = next((name for name, form in _FORMS.items() if found and _equal(found, form)), None)
    return tensors.activate(b, name, expression.x) if name and expression.x else None


class _Expression:
    def __init__(self, op: Op):
        self.x: Value | None = None
        self._type, self._block, self._seen = op.result.type, op.block, 0

    def read(self, value: Any) -> _Sum | None:
        if (number := uniform(value)) is not None:
            return {(0, None): float(number)}
        self._seen += 1
        if not isinstance(value, Value) or not value.is_tensor or self._seen > _LARGEST:
            return None
        op, wide = value.op, self._type.of("f32")
        if value.type not in (self._type, wide):
            return None
        if cast := value.made_by(*CASTS):  # a power of 16-bit floats is taken in f32
            widens, narrows = (
                cast.operands[0].type == self._type,
                cast.operands[0].type == wide and len(value.users) == 1,
            )
            if widens or narrows:
                return self.read(cast.operands[0])
        kind = op.name.split(".")[1] if op and op.name.startswith("aten.") else ""
        # The tensor itself is read several times, and everything made from it once.
        shared = len(value.users) > 1 and self._seen > 1
        if op is None or shared or not (kind in _STEPS or op.name in _FUNCTIONS) or op.block != self._block:
            self.x = self.x or value
            return {(1, None): 1.0} if value == self.x and value.type == self._type else None
        parts = [self.read(arg) for arg in op.args]
        known = [part for part in parts if part is not None]
        if len(known) < len(parts):
            return None
        return _function(op.name, known[0]) if op.name in _FUNCTIONS else _STEPS[kind](*known)


def _function(name: str, argument: _Sum) -> _Sum | None:
    if any(function for _, function in argument):
        return None
    return {(0, (name, tuple(sorted((power, factor) for (power, _), factor in argument.items())))): 1.0}


def _add(x: _Sum, y: _Sum, alpha: _Sum) -> _Sum | None:
    scaled = _multiply(y, alpha)
    return scaled and {term: x.get(term, 0) + scaled.get(term, 0) for term in x | scaled}


def _multiply(x: _Sum, y: _Sum) -> _Sum | None:
    total: _Sum = {}
    for (power, function), factor in x.items():
        for (other_power, other_function), other_factor in y.items():
            if function and other_function:
                return None
            term = power + other_power, function or other_function
            total[term] = total.get(term, 0) + factor * other_factor
    return total


def _divide(x: _Sum, y: _Sum, *mode: _Sum) -> _Sum | None:
    number = y.get((0, None)) if len(y) == 1 and not mode else None
    return _multiply(x, {(0, None): 1 / number}) if number else None


def _cube(x: _Sum, exponent: _Sum) -> _Sum | None:
    square = _multiply(x, x) if exponent == {(0, None): 3} else None
    return square and _multiply(square, x)


_STEPS: dict[str, Any] = {"add": _add, "mul": _multiply, "div": _divide, "pow": _cube}


def _equal(x: Any, y: Any) -> bool:
    if isinstance(x, dict):
        x, y = (tuple(sorted(side.items(), key=lambda term: (term[0][0], bool(term[0][1])))) for side in (x, y))
    if isinstance(x, tuple) and isinstance(y, tuple):
        return len(x) == len(y) and all(map(_equal, x, y))
    return math.isclose(x, y, rel_tol=_DIGITS) if isinstance(x, float) and isinstance(y, float) else bool(x == y)
