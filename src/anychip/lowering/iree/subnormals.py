"""Let dispatches compute with subnormal floats, as PyTorch does. These edit a module at IREE's stream level."""

import math
from collections.abc import Collection
from typing import Any

from iree.compiler import ir

from anychip.lowering.codegen.templates import insert

_HOST = ("util.func", "util.initializer")
_BELOW_RED_ZONE = "leaq -136(%rsp), %rsp; {}; leaq 136(%rsp), %rsp"
# The register's type, the code that reads it and clears its bits for flushing, and the code that restores it.
_CODE = {
    "mxcsr": (
        "i32",
        _BELOW_RED_ZONE.format("stmxcsr (%rsp); movl (%rsp), $0; andl $$0xffff7fbf, (%rsp); ldmxcsr (%rsp)"),
        _BELOW_RED_ZONE.format("movl $0, (%rsp); ldmxcsr (%rsp)"),
        "~{flags}",
    ),
    "fpcr": ("i64", r"mrs $0, fpcr\0Abic x9, $0, #0x1000000\0Amsr fpcr, x9", "msr fpcr, $0", "~{x9}"),
}
_MIN_NORMAL = 2.0**-126
# Below the first number, the argument and then the result are each changed by an op and an operand.
_SHIFTS = {
    "math.log": (_MIN_NORMAL, ("mulf", 2.0**32), ("subf", 32 * math.log(2))),
    "math.log2": (_MIN_NORMAL, ("mulf", 2.0**32), ("subf", 32.0)),
    "math.exp": (-80.0, ("addf", 32.0), ("mulf", math.exp(-32))),
}


def extend_functions(module: Any) -> None:
    """Make elementary functions right for subnormals.

    IREE 3.14's polynomials for f32 stop at the least normal number, so their arguments are moved into range.
    """
    found = []

    def visit(op: Any) -> Any:
        if op.name in _SHIFTS and str(op.result.type) == "f32":
            found.append(op)
        return ir.WalkResult.SKIP if op.name in _HOST else ir.WalkResult.ADVANCE

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    for op in found:
        limit, (inward, shift), (outward, amends) = _SHIFTS[op.name]
        text = f"""%limit = arith.constant {limit:.9e} : f32
            %shift = arith.constant {shift:.9e} : f32
            %amends = arith.constant {amends:.9e} : f32
            %low = arith.cmpf olt, %x0, %limit : f32
            %shifted = arith.{inward} %x0, %shift : f32
            %argument = arith.select %low, %shifted, %x0 : f32
            %value = {op.name} %argument : f32
            %amended = arith.{outward} %value, %amends : f32
            %result = arith.select %low, %amended, %value : f32"""
        op.result.replace_all_uses_with(insert(text, list(op.operands), op.result.type, op))
        op.erase()


def stop_flushing(module: Any, register: str, kernels: Collection[str]) -> None:
    """Make each dispatch turn off flush-to-zero, which IREE 3.14's runtime sets on a CPU."""
    kind, enter, leave, clobbered = _CODE[register]
    holder = ir.Module.parse(f"""func.func @holder() {{
      %mode = llvm.inline_asm has_side_effects "{enter}", "=r,~{{memory}},{clobbered}" : () -> {kind}
      llvm.inline_asm has_side_effects "{leave}", "r,~{{memory}}" %mode : ({kind}) -> ()
      return }}""")
    first, last, _ = holder.body.operations[0].regions[0].blocks[0].operations

    def visit(op: Any) -> Any:
        if op.name != "func.func":
            return ir.WalkResult.SKIP if op.name in _HOST else ir.WalkResult.ADVANCE
        blocks = [op.regions[0].blocks[0]]
        if op.attributes["sym_name"].value in kernels:  # most of a kernel's workgroups are empty
            blocks = [task.regions[0].blocks[0] for task in blocks[0].operations if task.operation.name == "scf.if"]
        for block in blocks:
            mode = first.operation.clone(ir.InsertionPoint.at_block_begin(block)).result
            last.operation.clone(ir.InsertionPoint.at_block_terminator(block)).operands[0] = mode
        return ir.WalkResult.SKIP

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
