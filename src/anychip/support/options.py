"""Check the options that a user gives, by their annotations.

An option's type is `Annotated` with a `msgspec.Meta`, which has its limits, and a description for the error message.
"""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, get_args, get_type_hints

import msgspec
from msgspec import Meta

from anychip.errors import AnychipError

Flag = Annotated[bool, Meta(description="true or false")]


def whole(minimum: int, maximum: int | None = None) -> Meta:
    """The limits of an `int`."""
    return Meta(ge=minimum, le=maximum, description=f"a whole number {_range(minimum, maximum)}")


def real(minimum: float, maximum: float | None = None) -> Meta:
    """The limits of a `float`."""
    return Meta(ge=minimum, le=maximum, description=f"a number {_range(minimum, maximum)}")


def checked(name: str, value: Any, kind: Any, error: type[AnychipError]) -> Any:
    """`value` as a `kind`, which may be optional. NumPy's numbers and arrays count as Python's."""
    try:
        return msgspec.convert(value.tolist() if hasattr(value, "tolist") else value, kind)
    except msgspec.ValidationError:
        raise error(f"{name} must be {_description(kind)}, not {value!r:.60}.") from None


def checked_fields(record: type, given: Mapping[str, Any], error: type[AnychipError]) -> dict[str, Any]:
    """`given` as arguments for the dataclass `record`. Only its fields that have a description are options."""
    kinds = _options(record)
    if unknown := [name for name in given if name not in kinds]:
        raise error(f"There is no option {unknown[0]!r:.60}. The options are {', '.join(kinds)}.")
    return {name: checked(name, value, kinds[name], error) for name, value in given.items()}


@functools.cache
def _options(record: type) -> dict[str, Any]:
    return {name: kind for name, kind in get_type_hints(record, include_extras=True).items() if _description(kind)}


def _description(kind: Any) -> str | None:
    found = (meta.description for part in (kind, *get_args(kind)) for meta in getattr(part, "__metadata__", ()))
    return next(found, None)


def _range(minimum: float, maximum: float | None) -> str:
    return f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
