"""Replay a recipe on a checkpoint's tensors."""

from collections.abc import Callable, Iterable

import numpy as np
import xxhash

from anychip.dtypes import NUMPY, Array, is_float
from anychip.errors import ArtifactError, WeightsError
from anychip.program import Recipe


def _concatenate(*parts: Array) -> Array:
    return np.concatenate(parts)


_STEPS: dict[str, Callable[..., Array]] = {"concatenate": _concatenate, "transpose": np.transpose}


def replay(recipe: Recipe, source: Callable[[str], Array]) -> Array:
    """The weight, row-major in meaning but possibly a strided view of its source."""
    if recipe.step == "source":
        return _convert(source(recipe.options["name"]), recipe)
    if recipe.step not in _STEPS:
        raise ArtifactError(f"This file makes a weight by the step {recipe.step!r}, which needs a newer anychip.")
    return _STEPS[recipe.step](*(replay(part, source) for part in recipe.inputs), **recipe.options)


def _convert(tensor: Array, recipe: Recipe) -> Array:
    dtype = NUMPY[recipe.dtype]
    if tensor.dtype == dtype:
        return tensor
    with np.errstate(over="ignore", invalid="ignore"):
        converted = tensor.astype(dtype)
    name = recipe.options["name"]
    if not is_float(dtype):
        if not np.array_equal(converted, tensor):
            raise WeightsError(f"{name} has values that {recipe.dtype} cannot hold. Give it as {recipe.dtype}.")
    elif (np.isinf(converted) & np.isfinite(tensor)).any():
        raise WeightsError(f"{name} has values too large for {recipe.dtype}. Compile with a wider dtype, such as f32.")
    return converted


def checksum(data: Array | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data if isinstance(data, bytes) else as_bytes(data).data)


def fingerprint(checksums: Iterable[str]) -> str:
    """One name for a whole set of weights, from the checksums of their row-major forms."""
    return checksum("".join(checksums).encode())


def as_bytes(array: Array) -> Array:
    """A flat byte view, or a copy if `array` is strided. Python's buffer protocol has no code for bf16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
