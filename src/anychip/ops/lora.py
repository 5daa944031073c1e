"""Add each token's own LoRA term to a linear layer's sums. `core.lora` describes the operands."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anychip.core.lora import HEAD, TILE
from anychip.core.shapes import TensorType
from anychip.kernels.launch import Declined
from anychip.kernels.lora_sites import LoraExpand, LoraShrink
from anychip.kernels.sites import Activation
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, functional, torch
from anychip.ops.base.request import Operand, Request, Stage, describe
from anychip.ops.linear import activate

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


def lora(
    sums: Tensor, x: Tensor, pool: Tensor, rank_list: Tensor, tile_list: Tensor,
    *, widths: tuple[int, ...], max_rank: int, activation: Activation | None = None, gated: bool = False,
    beside: bool = False,
) -> Tensor:  # fmt: skip
    """The activation and the gate are the layer's own, and follow the term.

    Only kernels need the `tile_list`, and `beside`, which says that the layer's product reads `x` and no copy of it.
    """
    wide, inputs = torch.float64 if x.dtype == torch.float64 else torch.float32, x.shape[-1]
    x, pool = x.reshape(rank_list.shape[0], inputs).to(wide), pool.to(wide)
    (first, rank), row = rank_list.long().chunk(2, 1), torch.arange(pool.shape[0], device=x.device)
    is_own, start, terms = (row >= first) & (row < first + rank), inputs * len(widths), []
    for part, width in enumerate(widths):
        hidden = functional.linear(x, pool[:, part * inputs : (part + 1) * inputs])
        terms.append(torch.where(is_own, hidden, 0.0) @ pool[:, start : start + width])
        start += width
    y = sums.to(wide) + torch.cat(terms, 1).reshape(*sums.shape)
    gate, *factors = y.chunk(1 + gated, -1)
    y = activate(activation, gate)
    return (y * factors[0] if gated else y).to(sums.dtype)


class Lora(Operator):
    """The operator `anychip.lora`."""

    types = f"float[*rows, _], T[*rows, _], T[_, _], i32[_, 2], i32[_, {HEAD + TILE}] -> float[*rows, _]"
    label = "lora"

    def requests(
        self, op: "Op", sums: Operand, x: Operand, pool: Operand, rank_list: Operand, tile_list: Operand,
        *, widths: tuple[int, ...], max_rank: int, activation: Activation | None, gated: bool, beside: bool,
    ) -> Iterator[Request | Declined]:  # fmt: skip
        if gated and (len(widths) > 2 or widths[0] != widths[-1]):
            yield Declined("its parts are not the halves of its gate")
            return
        sizes = {"tokens": rank_list.shape[0], "tiles": tile_list.shape[0], "ranks": pool.shape[0]}
        shape, lists = (x.dtype, describe(sizes), x.shape[-1], widths, max_rank), {"pool": pool, "tile_list": tile_list}
        shrink, expand = LoraShrink(*shape, beside), LoraExpand(*shape, activation, gated, sums.dtype != x.dtype)
        hidden = TensorType((sizes["tokens"], len(widths), shrink.splits, shrink.pitch), "f32")
        stage = Stage(Request(shrink, {"x": x, "after": sums, **lists}, sizes), hidden, ("hidden", "scratch"))
        if activation:
            yield Request(expand, {**lists, "sums": sums, "rank_list": rank_list}, sizes, before=(stage,))
        else:
            yield Request(expand, lists, sizes, into=sums, before=(stage,))


LORA = Lora("anychip.lora", lora)
