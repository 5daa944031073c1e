"""Give all the numbers that the host's branches pass 64 bits. This edits a module at IREE's stream level.

IREE 3.14's VM orders a branch's moves as if a 32-bit register could not be half of a 64-bit one. So a size may
overwrite a loop's condition before that has been moved, and the loop never ends.
"""

from typing import Any

from iree.compiler import ir

from anychip.lowering.iree.queueing import edges_to


def widen_arguments(module: Any) -> None:
    wide = ir.IntegerType.get_signless(64)
    for function in (op.operation for op in module.body.operations if op.operation.name == "util.func"):
        for block in list(function.regions[0].blocks)[1:]:
            for argument in block.arguments:
                if str(kind := argument.type) not in ("i1", "i8", "i16", "i32") or not (edges := edges_to(argument)):
                    continue
                for branch, position in edges:
                    with ir.InsertionPoint(branch), branch.location:
                        widened = ir.Operation.create("arith.extui", [wide], [branch.operands[position]])
                    branch.operands[position] = widened.result
                argument.set_type(wide)
                with ir.InsertionPoint.at_block_begin(block), function.location:
                    narrowed = ir.Operation.create("arith.trunci", [kind], [argument])
                argument.replace_all_uses_except(narrowed.result, narrowed)
