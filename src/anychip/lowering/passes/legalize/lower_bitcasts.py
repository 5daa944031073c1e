"""Reading a float's bits as an integer, or the reverse, becomes an elementwise op.

IREE 3.14's own lowering stops fusion, and crashes on a tensor of rank 0.
"""

from anychip.core.dtypes import NUMPY
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.iree import native


@rewrites("aten.view.dtype")
def lower_bitcasts(op: Op, b: Builder) -> Value | None:
    x, result = op.operands[0], op.result.type
    if NUMPY[x.dtype].itemsize != NUMPY[result.dtype].itemsize or {x.dtype, result.dtype} & {"bool", "c64"}:
        return None
    return native.from_builtin(b, b.create("arith.bitcast", [native.builtin(b, x)], [result.builtin()])[0], result)
