"""An embedding whose table is tied to a packed linear layer reads the packed form, so the table is held only once."""

from anychip.lowering.ir.generics import Generic
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("aten.embedding")
def gather_from_panels(op: Op, b: Builder) -> Value | None:
    table, ids = op.operands[:2]
    if table.weight not in b.module.in_panels:
        return None
    axes = [f"d{axis}" for axis in range(ids.rank)]
    g = Generic(b, [*axes, "column"])
    element = g.read(table, g.cast("index_cast", "%id", ids.dtype, "index"), "%column")
    return g.finish("gather", {"id": (ids, ", ".join(axes))}, op.result.type, element)
