"""Frozen dataclasses to JSON and back, checked against their annotations."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)


def encode(value: Any) -> bytes:
    return json.dumps(value, default=vars, separators=(",", ":")).encode()


def decode(kind: type[T], data: bytes, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> T:
    """Raises `ValueError` if `data` is not a `kind`. Fields that `kind` does not have are ignored."""
    try:
        return typing.cast(T, _build(kind, json.loads(data, object_hook=object_hook)))
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from error


def _build(kind: Any, value: Any) -> Any:
    if kind is Any or kind is type(value):
        return value
    if kind is float and type(value) is int:
        return float(value)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple and isinstance(value, list):
        return tuple(_build(arguments[0], item) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _build(arguments[1], item) for key, item in value.items()}
    if origin is Literal and value in arguments:
        return value
    if origin in (types.UnionType, typing.Union):
        return value if type(value) in arguments else _build(arguments[0], value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return kind(**{name: _build(hint, value[name]) for name, hint in _hints(kind).items() if name in value})
    raise ValueError(f"expected {getattr(kind, '__name__', kind)}, found {value!r:.40}")
