"""Widen empty bindings, since Vulkan refuses to bind no bytes, as a sum over an empty tensor would.

So at IREE's stream level, an empty range of a buffer becomes its first byte, which no shader then touches.
"""

from typing import Any

from iree.compiler import ir

from anychip.lowering.iree.queueing import find


def widen(module: Any) -> None:
    for op in find(module.operation, "stream.resource.alloc"):
        _widen(op, op, None, 0)
    for op in find(module.operation, "stream.resource.subview"):
        _widen(op, op, 2, 3)
    for commands in find(module.operation, "stream.cmd.execute"):
        for op in find(commands, "stream.cmd.dispatch"):
            *_, bindings = op.attributes["operandSegmentSizes"]
            for length in range(len(op.operands) - bindings, len(op.operands)):  # their offsets come just before
                _widen(op, commands, length - bindings, length)


def _widen(op: Any, before: Any, offset: int | None, length: int) -> None:
    """Widen one binding. `offset` and `length` are places among the operands of `op`."""
    size, index = op.operands[length], ir.IndexType.get()
    if getattr(size.owner, "name", None) == "arith.constant" and size.owner.attributes["value"].value:
        return
    with ir.InsertionPoint(before), before.location:

        def make(name: str, *operands: Any, **attributes: Any) -> Any:
            return ir.Operation.create(f"arith.{name}", [index], list(operands), attributes).result

        one = make("constant", value=ir.IntegerAttr.get(index, 1))
        op.operands[length] = make("maxui", size, one)
        if offset is not None:
            op.operands[offset] = make("muli", op.operands[offset], make("minui", size, one))
