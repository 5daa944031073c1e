"""An embedding whose table is tied to a packed linear layer reads the packed form, so the table is held only once."""

from anychip.lowering import native
from anychip.lowering.ir import Op, Value
from anychip.lowering.rewriter import Builder, rewrites
from anychip.weights.recipes import checksum


@rewrites("aten.embedding")
def gather_from_panels(op: Op, b: Builder) -> Value | None:
    table, ids = op.operands[:2]
    loads = (other for other in b.module.ops() if table.weight and other.name == "anychip.weight")
    twin = next((load for load in loads if load.attribute("key") == table.weight and load.attribute("panel")), None)
    if twin is None:
        return None
    packed, result = b.amend(twin), op.result.type
    axes = [f"d{axis}" for axis in range(ids.rank)]
    maps = [
        f"affine_map<({', '.join([*axes, 'column'])}) -> ({', '.join(used)})>" for used in (axes, [*axes, "column"])
    ]
    dynamic = [axis for axis, size in enumerate(ids.shape) if not isinstance(size, int)]
    sizes = "".join(
        f"%c{axis} = arith.constant {axis} : index\n%n{axis} = tensor.dim %ids, %c{axis} : {ids.type.builtin()}\n"
        for axis in dynamic
    )
    parallel = ", ".join(['"parallel"'] * (ids.rank + 1))
    body = f"""(%table: {packed.type.builtin()}, %ids: {ids.type.builtin()}) -> {result.builtin()} {{
      {sizes}
      %width = arith.constant {twin.attribute("panel")} : index
      %group = arith.constant {twin.attribute("group") or 1} : index
      %empty = tensor.empty({", ".join(f"%n{axis}" for axis in dynamic)}) : {result.builtin()}
      %rows = linalg.generic {{indexing_maps = [{", ".join(maps)}], iterator_types = [{parallel}]}}
          ins(%ids : {ids.type.builtin()}) outs(%empty : {result.builtin()}) {{
        ^bb0(%id: {ids.dtype}, %unused: {table.dtype}):
          %row = arith.index_cast %id : {ids.dtype} to index
          %panel = arith.divui %row, %width : index
          %lane = arith.remui %row, %width : index
          %column = linalg.index {ids.rank} : index
          %step = arith.divui %column, %group : index
          %within = arith.remui %column, %group : index
          %start = arith.muli %lane, %group : index
          %place = arith.addi %start, %within : index
          %element = tensor.extract %table[%panel, %step, %place] : {packed.type.builtin()}
          linalg.yield %element : {table.dtype}
      }} -> {result.builtin()}
      return %rows : {result.builtin()}
    }}"""
    symbol = f"gather_{checksum(body.encode())[:8]}"
    return native.call(b, symbol, f"func.func private @{symbol}{body}", [packed, ids], result)
