"""`replace` for a dataclass or a msgspec `Struct` alike, as Python 3.13 has it in `copy`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import msgspec

__all__ = ["replace"]

if TYPE_CHECKING:  # mypy checks the fields of both kinds for this function
    from dataclasses import replace
else:

    def replace(record: Any, /, **changes: Any) -> Any:
        return (msgspec.structs if isinstance(record, msgspec.Struct) else dataclasses).replace(record, **changes)
