"""Write the new values of the inputs that a module changes in place into the caller's tensors."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from anychip.core.dtypes import NUMPY, is_torch, short_name, to_numpy, to_torch
from anychip.core.program import Signature, TensorSpec
from anychip.errors import InputError
from anychip.runtime.interop.conversion import UnrepresentableError, convert

_OVERLAPPING = "a broadcast or overlapping view"


def check(signature: Signature, given: Sequence[Any]) -> None:
    """Check that the mutated inputs can be written.

    Raises `InputError` if one cannot be written. It comes before the call, which may change the model's state.
    """
    for position in signature.mutated_inputs:
        target, spec = given[position], signature.inputs[position]
        if target is None:
            continue
        if obstacle := _obstacle(target):
            raise InputError(
                f"The model changes {spec.name} in place, but that is {obstacle}. Pass a writable array or tensor."
            )
        if signature.state and (dtype := _narrower(target, spec)):
            raise InputError(
                f"The model changes {spec.name} in place, and {dtype} may not hold the result. Pass it as {spec.dtype}."
            )


def apply(signature: Signature, given: Sequence[Any], updates: Sequence[Any]) -> None:
    """Writes all of them or none. After `check`, only a model without state can fail here, so nothing has changed."""
    due = [(given[n], signature.inputs[n], update) for n, update in zip(signature.mutated_inputs, updates, strict=True)]
    for target, spec, update in due:
        if dtype := _narrower(target, spec):
            _check_fit(update, dtype, spec)
    for target, _, update in due:
        if is_torch(target):
            target.detach().copy_(update if is_torch(update) else to_torch(to_numpy(update)))
        elif isinstance(target, np.ndarray):
            target[...] = to_numpy(update)
        elif target is not None:
            target[...] = update


def _check_fit(update: Any, dtype: np.dtype[Any], spec: TensorSpec) -> None:
    try:
        convert(to_numpy(update), dtype)
    except UnrepresentableError as error:
        raise InputError(
            f"The model changes {spec.name} in place to {error}, which {dtype} cannot hold. Pass it as {spec.dtype}."
        ) from None


def _narrower(target: Any, spec: TensorSpec) -> np.dtype[Any] | None:
    """The type of `target`, if the compiled type has values that it lacks."""
    dtype = getattr(target, "dtype", None)
    if is_torch(target):
        dtype = NUMPY[name] if (name := short_name(dtype)) else np.dtype(str(dtype).removeprefix("torch."))
    if not isinstance(dtype, np.dtype) or np.can_cast(NUMPY[spec.dtype], dtype):
        return None
    return dtype


def _obstacle(target: Any) -> str | None:
    if isinstance(target, np.ndarray):
        if not target.flags.writeable:
            return "read-only"
        dense = target.flags.c_contiguous
        return _OVERLAPPING if not dense and _overlaps(target.shape, target.strides, target.itemsize) else None
    if is_torch(target):
        if target.is_inference() and not sys.modules["torch"].is_inference_mode_enabled():
            return "an inference tensor, outside inference mode"
        return _OVERLAPPING if not target.is_contiguous() and _overlaps(target.shape, target.stride(), 1) else None
    try:
        target[...] = target
    except Exception:  # each library has its own error for an immutable array
        return f"a {type(target).__name__}"
    return None


def _overlaps(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether two elements may share memory: an axis steps within the span of those with smaller strides."""
    span = itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape, strict=True) if size > 1):
        if stride < span:
            return True
        span += stride * (size - 1)
    return False
