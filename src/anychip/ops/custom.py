"""A user's op, as a program holds it: `anychip.custom(*results, tensors, call)`.

The `results` are those of its traced definition, so a file can be lowered again without the user's Python. `call` is
JSON: the op's name, the names of the `tensors`, its other arguments, and the names of any that differ from a default.
"""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from anychip.ops.base.operator import Operator
from anychip.ops.base.request import Request
from anychip.ops.base.schema import SchemaError

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


class CustomCall(NamedTuple):
    """The name and the arguments of one call of a user's op."""

    name: str
    tensors: list[str]
    constants: dict[str, Any]
    optional: tuple[str, ...] = ()

    @staticmethod
    def of(op: "Op") -> "CustomCall":
        return msgspec.convert(json.loads(op.args[-1]), CustomCall)  # Python's JSON has infinities


def custom(*operands: Any) -> Any:
    return operands[:-2] if len(operands) > 3 else operands[0]


class Custom(Operator):
    """The operator `anychip.custom`."""

    def attributes(self, op: "Op") -> dict[str, Any]:
        return {}

    def verify(self, op: "Op") -> None:
        try:
            names, tensors = CustomCall.of(op).tensors, op.args[-2]
        except (ValueError, TypeError, IndexError) as error:
            raise SchemaError(f"its call cannot be read: {error}") from None
        if not isinstance(tensors, list) or len(tensors) != len(names):
            raise SchemaError(f"it does not have the tensors {', '.join(names)}")
        if [x.raw.type for x in op.operands[:-2]] != [x.raw.type for x in op.results]:
            raise SchemaError("its results are not those of its definition")

    def cost(self, op: "Op") -> int:
        """It may sum over any axis."""
        return max((2 * size for x in op.args[-2] for size in x.shape if isinstance(size, int)), default=10)

    def requests(self, op: "Op", *operands: Any) -> Iterator[Request]:
        call = CustomCall.of(op)
        tensors = dict(zip(call.tensors, operands[-2], strict=True))
        yield self.call_request(op, call.name, tensors, call.constants, call.optional)


CUSTOM = Custom("anychip.custom", custom)
