"""A view with dynamic sizes becomes IREE's reshape, which is free and takes any sizes.

torch-mlir has to guess which axes a view splits or merges, and with several dynamic ones it fails or guesses wrong.
"""

from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.iree import native


@rewrites("aten.view")
def lower_dynamic_views(op: Op, b: Builder) -> Value | None:
    x, result = op.operands[0], op.result.type
    if x.type.is_static and result.is_static:
        return None
    return native.reshape(b, x, result, op.args[1])
