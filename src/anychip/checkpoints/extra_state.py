"""Digests of the values from a module's `get_extra_state`. They are compiled in, so they can only be compared."""

import io
from collections.abc import Mapping, Set
from typing import Any

from anychip.core.dtypes import to_numpy
from anychip.support.checksums import checksum

_MAX_DEPTH = 16  # an object may refer to itself


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def digest(state: Any) -> str:
    """The same for equal states, whether their tensors are PyTorch's or NumPy's. Empty for one that holds nothing."""
    plain = _plain(state, _MAX_DEPTH)
    return "" if plain is None or plain == [] else checksum(repr(plain).encode())


def _plain(value: Any, depth: int) -> Any:
    if depth == 0 or getattr(value, "is_meta", False):
        return "?"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        array = to_numpy(value)
        return [str(array.dtype), array.shape, checksum(array.tobytes())] if array.size else []
    if isinstance(value, io.BytesIO):
        return value.getvalue() or []
    if isinstance(value, Mapping):
        return sorted((repr(key), repr(_plain(item, depth - 1))) for key, item in value.items())
    if isinstance(value, Set):
        return sorted(repr(_plain(item, depth - 1)) for item in value)
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    if hasattr(value, "__dict__"):
        return [getattr(value, "__qualname__", type(value).__name__), _plain(vars(value), depth - 1)]
    return value
