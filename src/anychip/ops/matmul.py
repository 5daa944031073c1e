"""Products of batches of matrices. These are PyTorch's own ops, and IREE compiles those that no kernel takes."""

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING

from anychip.core.shapes import Dim, product
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.ops.base.operator import Operator
from anychip.ops.base.request import Operand, Request, describe, strided

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


class Matmul(Operator):
    """The operator for PyTorch's batched matmuls."""

    label, strided = "matmul", True

    def requests(self, op: "Op", x: Operand, y: Operand) -> Iterator[Request | Declined]:
        if min(x.ndim, y.ndim) < 2:
            yield Declined("one side is a vector")
            return
        *leading, rows, columns = op.result.shape
        *batch, heads = leading or (1,)
        sizes = {"batch": product(batch), "heads": heads, "rows": rows, "columns": columns, "depth": x.shape[-1]}
        x, y = (m.expand(*leading, *m.shape[-2:]).reshape(sizes["batch"], heads, *m.shape[-2:]) for m in (x, y))
        _, _, (*_, down, across) = y.window()
        transposed = down == 1 and across != 1
        buffers = {"x": strided("x", x, sizes), "y": strided("y", y.mT if transposed else y, sizes)}
        yield Request(sites.Batched(op.result.dtype, describe(sizes), transposed), buffers, sizes)

    def expand(self, op: "Op", x: Operand, y: Operand) -> None:
        return None

    def cost(self, op: "Op") -> Dim:
        return 2 * op.operands[0].shape[-1]


MATMUL, BMM, MM = (Matmul(f"aten.{name}", operator.matmul) for name in ("matmul", "bmm", "mm"))
