"""An RMS norm of each head, and then rotary embedding."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anychip.core.records import replace
from anychip.kernels.launch import Declined
from anychip.ops.base.pytorch import Tensor
from anychip.ops.base.request import Operand, Request
from anychip.ops.norm import norm
from anychip.ops.rotary import Rotary, rotary

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


def normed_rotary(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, *, epsilon: float) -> Tensor:
    return rotary(norm(x, weight, epsilon=epsilon, centered=False), cos, sin)


class NormedRotary(Rotary):
    """The operator `anychip.normed_rotary`."""

    types = "T[*shape, size], T[_, _, _, size], T[_, _, _, size], f32[size] -> T[*shape, size]"

    def requests(self, op: "Op", *operands: Operand, epsilon: float) -> Iterator[Request | Declined]:  # type: ignore[override]
        for plain in super().requests(op, *operands[:3]):
            if isinstance(plain, Request):
                site = replace(plain.site, epsilon=epsilon)  # type: ignore[call-arg]
                plain = replace(plain, site=site, buffers={**plain.buffers, "weight": operands[3]})
            yield plain


NORMED_ROTARY = NormedRotary("anychip.normed_rotary", normed_rotary)
