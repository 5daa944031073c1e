"""Add ops to a dispatch from their text."""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir


def insert(text: str, operands: Sequence[Any], kind: Any, before: Any) -> Any:
    """Insert ops from their text. `text` makes `%result`, of the type `kind`, from `%x0`, `%x1` and so on."""
    arguments = ", ".join(f"%x{n}: {operand.type}" for n, operand in enumerate(operands))
    holder = ir.Module.parse(f"func.func @holder({arguments}) -> {kind} {{ {text}\nreturn %result : {kind} }}")
    block = holder.body.operations[0].regions[0].blocks[0]
    *steps, last = block.operations
    for argument, operand in zip(block.arguments, operands, strict=True):
        argument.replace_all_uses_with(operand)
    for step in steps:
        step.move_before(before)
    return last.operands[0]
