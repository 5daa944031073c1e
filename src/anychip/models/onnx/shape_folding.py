"""Constant folding of ONNX's shape arithmetic. It runs while tracing, so that sizes stay symbols."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_false, statically_known_true

from anychip.core.dtypes import NUMPY, Array
from anychip.models.onnx.reading import check_type
from anychip.models.onnx.registry import Value

_MAX_ELEMENTS = 4096  # elements that are made here
_SYMBOLS = (torch.SymInt, torch.SymFloat)


def known(items: Sequence[Any]) -> Array:
    array = np.empty(len(items), object)
    for position, item in enumerate(items):
        array[position] = item
    return _settled(array, np.int64)


def fold(kind: str, given: Sequence[Value | None], attributes: Mapping[str, Any]) -> Array | None:
    """The op's folded result, or `None` if the op has to work on tensors."""
    arrays: Any = given
    if any(isinstance(value, torch.Tensor) for value in given):
        return None
    if kind in _ELEMENTWISE and attributes.keys() <= {"fmod"} and math.prod(_shape(arrays)) <= _MAX_ELEMENTS:
        return None if attributes.get("fmod") else _elementwise(kind, arrays)
    data = len(given) if kind == "Concat" else kind not in ("ConstantOfShape", "Range")
    if kind not in _MOVES or any(value is not None and value.dtype == object for value in arrays[data:]):
        return None
    made = _MOVES[kind](*arrays, **attributes)
    if made is None or isinstance(made, np.ndarray | np.generic):
        return made if made is None else _settled(np.asarray(made), None)
    return known([made]).reshape(())


def _shape(arrays: Sequence[Array]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(array.shape for array in arrays))


def _settled(array: Array, dtype: Any) -> Array:
    """The array with an ordinary dtype, if no element is a symbol."""
    if array.dtype != object or any(isinstance(item, _SYMBOLS) for item in array.flat):
        return array
    return array.astype(dtype or (np.float32 if any(isinstance(item, float) for item in array.flat) else np.int64))


def _each(function: Callable[..., Any], arrays: Sequence[Array], dtype: Any) -> Array:
    made = np.empty(_shape(arrays), object)
    spread = [np.broadcast_to(array, made.shape) for array in arrays]
    for index in np.ndindex(made.shape):
        made[index] = function(*(array.item(index) for array in spread))
    return _settled(made, dtype)


def _elementwise(kind: str, arrays: Sequence[Array]) -> Array | None:
    typed = arrays[1:] if kind == "Where" else arrays[:1] if kind == "Pow" else arrays
    dtype = bool if kind in _TESTS else next((array.dtype for array in typed if array.dtype != object), None)
    try:
        return _each(_ELEMENTWISE[kind], arrays, dtype)
    except (ArithmeticError, ValueError, TypeError):  # Python raises where tensors give infinity or NaN, or wrap round
        return None


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, float | torch.SymFloat):
        return a / b
    return a // b if bool(a >= 0) == bool(b >= 0) else -(-a // b)


def _nudged(x: Any, direction: int) -> Any:
    """A size that is about to be rounded, moved by as much as f32 surely forgives.

    Symbols are computed in f64, where ten times the f32 nearest to 0.7 falls short of seven.
    """
    numbers = x.node.expr.atoms(sympy.Float) if isinstance(x, torch.SymFloat) else ()
    inexact = any(not (float(number) * 2**12).is_integer() for number in numbers)
    return x * (1 + direction * 2**-25) if inexact else x


def _test(function: Callable[..., Any]) -> Callable[..., bool]:
    """A comparison that gives a bool. Deciding on a symbol adds a condition to the signature."""

    def decide(*items: Any) -> bool:
        result = function(*items)
        by_values = isinstance(result, torch.SymBool) and free_unbacked_symbols(result)
        if by_values and not (statically_known_true(result) or statically_known_false(result)):
            raise ValueError("only the running model can tell")
        return bool(result)

    return decide


_TESTS: dict[str, Callable[..., Any]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Not": operator.not_,
    "And": operator.and_,
    "Or": operator.or_,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: _test(function) for name, function in _TESTS.items()},
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul", "Mod", "Neg", "Abs", "Pow")},
    "Div": _divide,
    "Sqrt": torch.sym_sqrt,
    "Floor": lambda x: torch.sym_float(math.floor(_nudged(x, 1))),
    "Ceil": lambda x: torch.sym_float(math.ceil(_nudged(x, -1))),
    "Where": lambda test, a, b: a if test else b,
    "Min": lambda *items: functools.reduce(torch.sym_min, items),
    "Max": lambda *items: functools.reduce(torch.sym_max, items),
}


def _cast(x: Array, to: int, saturate: int = 1, round_mode: str = "") -> Array:
    dtype = NUMPY[check_type(to, "a cast")]
    if x.dtype != object:
        with np.errstate(all="ignore"):
            return x.astype(dtype)
    converters: dict[str, Any] = {"b": bool, **dict.fromkeys("iu", lambda item: torch.sym_int(_nudged(item, 1)))}
    return _each(converters.get(dtype.kind, torch.sym_float), [x], dtype)


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array | None:
    if steps is not None and min(steps) < 0:
        starts = [max(start, -x.shape[axis]) for start, axis in zip(starts, _or_all(axes, starts), strict=True)]
    index = [slice(None)] * x.ndim
    for n, axis in enumerate(_or_all(axes, starts)):
        index[axis] = slice(int(starts[n]), int(ends[n]), 1 if steps is None else int(steps[n]))
    return x[tuple(index)]


def _or_all(axes: Any, starts: Any) -> Any:
    return range(len(starts)) if axes is None else axes


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[n] if size == 0 and not allowzero else size for n, size in enumerate(shape)])


def _filled(shape: Array, value: Array | None = None) -> Array | None:
    small = value is not None and value.dtype.kind in "biu" and shape.size <= 1 and shape.prod() <= 64
    return np.full(shape, value.item(), value.dtype) if small and value is not None else None


def _range(start: Array, limit: Array, delta: Array, stash_type: int = 1) -> Array | None:
    steps = range(start.item(), limit.item(), delta.item()) if start.dtype.kind == "i" else None
    return np.array(steps, start.dtype) if steps is not None and len(steps) <= 64 else None


def _product(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array | None:
    fits = x.ndim == 1 and x.dtype.kind in "iO" and not noop_with_empty_axes
    return known([math.prod(x.tolist())]).reshape([1] * keepdims) if fits else None


def _axes(axes: Any) -> tuple[int, ...] | None:
    return None if axes is None else tuple(np.ravel(axes).tolist())


_MOVES: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Cast": _cast,
    "Gather": lambda x, indices, axis=0: x.take(indices, axis),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Slice": _slice,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _axes(axes) or ()),
    "Squeeze": lambda x, axes=None: x.squeeze(_axes(axes)),
    "Reshape": _reshape,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "ConstantOfShape": _filled,
    "Range": _range,
    "ReduceProd": _product,
}
