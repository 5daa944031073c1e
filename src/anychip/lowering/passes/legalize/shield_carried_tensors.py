"""Each tensor that a loop carries goes through a barrier, before the first turn and after every turn.

IREE 3.14 packs such tensors into one buffer, and carries their offsets. Where an offset is a constant on only one of
those two ways, `iree-util-apply-patterns` may keep the constant for both. A turn then reads another tensor's memory.

The barrier also makes the host wait for each turn. It would otherwise allocate the memory of all turns at once.
"""

from anychip.lowering.ir import rewriter
from anychip.lowering.ir.graph import LOOP, Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass
from anychip.lowering.iree import native


def _shield(loop: Op, b: Builder) -> list[Value] | None:
    if not any(value.is_tensor for value in loop.operands):
        return None
    end = loop.blocks[0].terminator
    for position, (value, first) in enumerate(zip(end.operands, loop.operands[1:], strict=True)):
        if value.is_tensor:  # IREE may not find the sizes of a branch's result
            like = first if first.shape == value.shape else None
            rewriter.set_operand(end, position, native.barrier(Builder(end), value, like))
    twin = b.copy(loop, [native.barrier(b, value) if value.is_tensor else value for value in loop.operands]).op
    return twin.results if twin else None


shield_carried_tensors = Pass("shield_carried_tensors", frozenset({LOOP}), _shield, once=True)
