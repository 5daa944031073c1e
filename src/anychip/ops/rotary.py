"""Rotary embedding (RoPE), on [batch, heads, length, size], with the halves of the last axis as the pairs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, torch
from anychip.ops.base.request import Operand, Request, describe, strided

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    turned = torch.cat([-second, first], 3)
    return x * cos + turned * sin


class Rotary(Operator):
    """The operator `anychip.rotary`."""

    types = "T[*shape, size], T[_, _, _, size], T[_, _, _, size] -> T[*shape, size]"
    label, widens, strided = "rotary", True, True

    def requests(self, op: "Op", x: Operand, cos: Operand, sin: Operand) -> Iterator[Request | Declined]:
        batch, heads, rows, width = op.result.shape
        if not isinstance(heads, int) or not isinstance(width, int):
            yield Declined("the number of heads is dynamic")
            return
        sizes = {"batch": batch, "rows": rows}
        buffers = {name: strided(name, each, sizes) for name, each in {"x": x, "cos": cos, "sin": sin}.items()}
        yield Request(sites.Rotary(x.dtype, describe(sizes), heads, width), buffers, sizes)


ROTARY = Rotary("anychip.rotary", rotary)
