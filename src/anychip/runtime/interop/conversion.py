"""Convert a tensor to another type. Floats may be rounded, but no value may be lost."""

import functools
import sys
from typing import Any

import ml_dtypes
import numpy as np

from anychip.core.dtypes import Array, is_float


class UnrepresentableError(ValueError):
    """The new type cannot hold the value that is this error's argument."""


def convert(array: Array, dtype: np.dtype[Any], is_mask: bool = False) -> Array:
    """Convert an array.

    Raises `UnrepresentableError`. In an additive mask, values below the range of `dtype` become its lowest.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype)
    if dtype.kind in "biu":
        if (lost := converted != array).any():
            raise UnrepresentableError(array[lost][0].item())
    elif _narrows(array.dtype, dtype) and not _is_within(array, dtype):
        _check_range(array, converted, np, -_largest(dtype) if is_mask else None)
    return converted


def convert_on_device(tensor: Any, dtype: Any, is_mask: bool) -> Any:
    """As `convert`, between torch's float types."""
    torch, converted = sys.modules["torch"], tensor.detach().to(dtype)
    if torch.finfo(dtype).max < torch.finfo(tensor.dtype).max:
        _check_range(tensor.detach(), converted, torch, torch.finfo(dtype).min if is_mask else None)
    return converted


@functools.cache
def _largest(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype.newbyteorder("=")).max)  # type: ignore[no-untyped-call]


def _narrows(old: np.dtype[Any], new: np.dtype[Any]) -> bool:
    if not is_float(old) and old.kind != "c":
        return new.type is np.float16  # the other floats reach past every integer
    return _largest(new) < _largest(old)


def _is_within(array: Array, dtype: np.dtype[Any]) -> bool:
    """A quick test that most arrays pass. NumPy is slow to find infinities in a 16-bit type."""
    if array.dtype.kind not in "fiu" or not array.size:
        return False
    return bool(-_largest(dtype) <= float(array.min()) and float(array.max()) <= _largest(dtype))


def _check_range(old: Any, new: Any, library: Any, lowest: float | None) -> None:
    """Raises if a finite value has become infinite, unless it is negative and may be given the `lowest` value."""
    if not (infinite := library.isinf(new)).any():
        return
    overflows = infinite & library.isfinite(old)
    refused = overflows if lowest is None else overflows & (old > 0)
    if refused.any():
        raise UnrepresentableError(old[refused][0].item())
    if lowest is not None:
        new[overflows] = lowest
