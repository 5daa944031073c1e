"""Ops in NumPy, for those that read no input, such as a table of positions. They keep the program's own precision."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anychip_hexagon.listing import FLOATS, NUMPY, Array, Instruction, Type

# Each takes the op's arguments.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha: x + alpha * y,
    "sub": lambda x, y, alpha: x - alpha * y,
    "mul": np.multiply,
    "pow": np.power,
    "div": lambda x, y, mode=None: _divide(x, y, mode),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), np.left_shift),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), np.right_shift),
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "round", "sqrt", "exp", "log", "log2", "tanh")},
    **{name: getattr(np, name) for name in ("fmod", "where", "sin", "cos", "matmul")},
    **{name: getattr(np, name) for op in ("and", "or", "xor", "not") for name in (f"logical_{op}", f"bitwise_{op}")},
    **dict.fromkeys(("mm", "bmm"), np.matmul),
    **dict.fromkeys(("_to_copy", "to", "clone", "alias", "Int", "tensor_static_info_cast"), lambda x, *_: x),
    **dict.fromkeys(("view", "unsqueeze", "squeeze"), lambda x, *_: x),  # every result is given its shape
    "permute": np.transpose,
    "transpose": np.swapaxes,
    "flip": lambda x, axes: np.flip(x, tuple(axes)),
    "slice": lambda x, axis, *bounds: x[(slice(None),) * (axis % x.ndim) + (slice(*bounds),)],
    "select": lambda x, axis, index: x.take(index, axis),
    "index_select": lambda x, axis, index: x.take(index, axis),
    "embedding": lambda table, index, *_: table[index],
    "index": lambda x, indices: x[tuple(slice(None) if index is None else index for index in indices)],
    "cat": lambda parts, axis: np.concatenate([part for part in parts if part.size] or parts, axis),
    "sum": lambda x, axes=None, *_: x.sum(_axes(axes)),
    "mean": lambda x, axes=None, *_: x.mean(_axes(axes)),
    "amax": lambda x, axes, _: x.max(_axes(axes)),
    "amin": lambda x, axes, _: x.min(_axes(axes)),
    "cumsum": lambda x, axis, _: x.cumsum(axis, np.float64 if x.dtype.kind == "f" else np.int64),
}
# Each takes the result's type first.
_MAKERS: dict[str, Callable[..., Any]] = {
    "aten.full": lambda kind, _, value, *__: np.full(kind.shape, value),
    "aten.expand": lambda kind, x, *_: np.broadcast_to(x, kind.shape),
    "aten.arange": lambda kind, *_: np.arange(kind.shape[0]),
    "aten.arange.start_step": lambda kind, start, _, step, *__: start + step * np.arange(kind.shape[0]),
    "aten.view.dtype": lambda kind, x, _: np.ascontiguousarray(x).view(NUMPY[kind.dtype]),
    "vtensor.literal": lambda kind, value: None if value is None else np.full(kind.shape, value),
}


def fold(instruction: Instruction, args: list[Any]) -> Array | None:
    """The result for these arrays, or `None` if the op is not among ours."""
    family, name, *_ = instruction.op.split(".")
    result: Type = instruction.result
    if instruction.op in _MAKERS:
        value = _MAKERS[instruction.op](result, *args)
    elif family == "aten" and name in _FUNCTIONS:
        value = _FUNCTIONS[name](*(map(_widened, args) if result.dtype in FLOATS else args))
    else:
        return None
    return None if value is None else np.asarray(value).astype(NUMPY[result.dtype]).reshape(result.shape)


def _widened(argument: Any) -> Any:
    """PyTorch computes an op of f16 in f32, where NumPy would round a number to f16 first."""
    return argument.astype(np.float32) if getattr(argument, "dtype", None) == np.float16 else argument


def _axes(axes: list[int] | None) -> tuple[int, ...] | None:
    return tuple(axes) if axes else None


def _divide(x: Array, y: Any, mode: str | None) -> Any:
    if mode is None:
        return x / y
    return (x - np.fmod(x, y)) // y if mode == "trunc" else x // y
