"""Typed values to JSON and back, through msgspec.

The text itself is the standard library's, since msgspec writes an infinity or a NaN as `null`.
"""

import json
from typing import Any, TypeVar

import msgspec
import numpy as np

T = TypeVar("T")


def encode(value: Any) -> bytes:
    return json.dumps(msgspec.to_builtins(value, enc_hook=_plain), separators=(",", ":")).encode()


def decode(kind: type[T], data: bytes) -> T:
    """Decode JSON. Raises `ValueError` if `data` is not a `kind`. Fields that `kind` does not have are ignored."""
    return convert(kind, parse(data))


def parse(data: bytes, **options: Any) -> Any:
    """The first half of `decode`, for a migration to follow."""
    try:
        return json.loads(data, **options)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def convert(kind: type[T], plain: Any) -> T:
    """The second half of `decode`."""
    try:
        return msgspec.convert(plain, kind, builtin_types=(bytes,), str_keys=True)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from error


def _plain(value: Any) -> Any:
    """Convert subclasses of the built-in types, and NumPy's numbers."""
    if isinstance(value, np.generic):
        return value.item()
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
