"""Convert a tensor to another type. Floats may be rounded, but no value may be lost."""

import functools
import math
import sys
from typing import Any

import ml_dtypes
import numpy as np

from anychip.dtypes import NUMPY, Array, is_float

# How a mask says "never": with a wide type's lowest value, or with the -1e9 of the first Transformer.
_MASKED = {
    *(float(ml_dtypes.finfo(NUMPY[name]).min) for name in ("bf16", "f32", "f64")),
    *(float(np.float32(-1e9).astype(NUMPY[name])) for name in ("bf16", "f32")),
}


class Unrepresentable(ValueError):
    """The new type cannot hold the value that is this error's argument."""


def convert(array: Array, dtype: np.dtype[Any], masks: bool = True) -> Array:
    """Raises `Unrepresentable`. With `masks`, an array of zeros and one of `_MASKED` gets the lowest of `dtype`."""
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype)
    if dtype.kind in "biu":
        if (lost := converted != array).any():
            raise Unrepresentable(array[lost][0].item())
    elif _narrows(array.dtype, dtype):
        _check_range(array, converted, np, float(ml_dtypes.finfo(dtype).min) if masks else None)
    return converted


def convert_on_device(tensor: Any, dtype: Any) -> Any:
    """As `convert`, between torch's float types."""
    torch, converted = sys.modules["torch"], tensor.detach().to(dtype)
    if torch.finfo(dtype).max < torch.finfo(tensor.dtype).max:
        _check_range(tensor.detach(), converted, torch, torch.finfo(dtype).min)
    return converted


@functools.cache
def _narrows(old: np.dtype[Any], new: np.dtype[Any]) -> bool:
    if not is_float(old) and old.kind != "c":
        return new.type is np.float16  # the other floats reach past every integer
    return float(ml_dtypes.finfo(new.newbyteorder("=")).max) < float(ml_dtypes.finfo(old.newbyteorder("=")).max)


def _check_range(old: Any, new: Any, library: Any, lowest: float | None) -> None:
    """Raises if a finite value has become infinite. A mask is given the `lowest` value of its `new` type instead."""
    if not (infinite := library.isinf(new)).any() or not (overflows := infinite & library.isfinite(old)).any():
        return
    values = old[overflows]
    first = values[0].item()
    is_mask = first in _MASKED and (values == values[0]).all() and (overflows | (old == 0) | (old == -math.inf)).all()
    if lowest is None or not is_mask:
        raise Unrepresentable(first)
    new[overflows] = lowest
