"""Layer norm and RMS norm, over the last axis."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anychip.core.records import replace
from anychip.core.shapes import product
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor
from anychip.ops.base.request import Operand, Request, describe

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op, Value


def norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float, centered: bool
) -> Tensor:
    if centered:
        x = x - x.mean(-1, keepdim=True)
    y = x * ((x * x).mean(-1, keepdim=True) + epsilon).rsqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


class Norm(Operator):
    """The operator `anychip.norm`."""

    types = "float[*rows, width], float[width], float[width] -> float[*rows, width]"
    label, widens = "norm", True

    def requests(
        self, op: "Op", x: Operand, weight: Operand, bias: Operand, *, epsilon: float, centered: bool
    ) -> Iterator[Request | Declined]:
        dtype, weights = op.result.dtype, {each.dtype for each in (weight, bias) if each is not None}
        if not isinstance(x.shape[-1], int):
            yield Declined("the normalised axis has a dynamic size")
            return
        if len(weights) > 1 or not {x.dtype, *weights} <= {dtype, "f32"}:
            yield Declined("the weight's type differs from the input's")
            return
        buffers, sizes = {"x": x, "weight": weight, "bias": bias}, {"rows": product(x.shape[:-1])}
        site = sites.Norm(
            dtype,
            describe(sizes),
            x.shape[-1],
            epsilon,
            centered=centered,
            weight=weight is not None,
            bias=bias is not None,
            wide_input=x.dtype != dtype,
            wide_weights=bool(weights - {dtype}),
        )
        if add := _addition(op):
            keeps_sum = any(user != op for user in add.result.uses)
            sides = {"x": x.of(add.operands[0]), "residual": x.of(add.operands[1])}
            fused = replace(site, residual=True, keeps_sum=keeps_sum)
            yield Request(fused, buffers | sides, sizes, also=(add,) if keeps_sum else ())
        yield Request(site, buffers, sizes)

    def absorbs(self, op: "Op") -> list["Value"]:
        return [add.result] if (add := _addition(op)) else []


def _addition(op: "Op") -> "Op | None":
    """The addition before a norm, if its kernel may do that too. Others that read the sum must all come later."""
    add = op.operands[0].made_by("aten.add.Tensor")
    if add is None or add.args[2] != 1 or add.block != op.block or add.result in op.operands[1:]:
        return None
    alike = all(side.is_tensor and side.type == add.result.type for side in add.operands[:2])
    return add if alike and all(user == op or op.precedes(user) for user in add.result.uses) else None


NORM = Norm("anychip.norm", norm)
