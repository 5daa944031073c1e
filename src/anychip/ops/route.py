"""The router of a mixture of experts: each token's best experts, and their shares of its result."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from anychip.core.shapes import product
from anychip.kernels import sites
from anychip.kernels.sites import Weighing
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, torch
from anychip.ops.base.request import Operand, Request, describe

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


def route(scores: Tensor, slots: int, weighing: Weighing) -> tuple[Tensor, Tensor]:
    """Top-k, with the softmax before or after it. `sites.Routing` describes the results."""
    x, experts = scores.float(), torch.arange(scores.shape[-1], device=scores.device)
    own, other = x.unsqueeze(-1), x.unsqueeze(-2)
    greater = (other > own) | ((other != other) & (own == own))
    equal = (other == own) | ((other != other) & (own != own))
    ranks = (greater | (equal & (experts < experts.unsqueeze(1)))).long().sum(-1, keepdim=False)
    fills = ranks.unsqueeze(-2) == torch.arange(slots, device=scores.device).unsqueeze(1)
    shares = torch.where(fills, other, 0.0).sum(-1, keepdim=False)
    if weighing != "scores":
        peak = x.amax(-1, keepdim=True)
        total = ((x if weighing == "softmax" else shares) - peak).exp().sum(-1, keepdim=True)
        shares = (shares - peak).exp() / total
    return shares, (fills.long() * experts).sum(-1, keepdim=False).to(torch.int32)


class Route(Operator):
    """The operator `anychip.route`."""

    types = "float[*rows, _] -> f32[*rows, slots], i32[*rows, slots]"
    label = "routing"

    def empty_results(self, *operands: Any) -> Any:
        scores, slots, _ = operands
        return tuple(scores.new_empty(*scores.shape[:-1], slots, dtype=kind) for kind in (torch.float32, torch.int32))

    def requests(self, op: "Op", scores: Operand, slots: int, weighing: Weighing) -> Iterator[Request]:
        sizes = {"rows": product(scores.shape[:-1])}
        site = sites.Routing(scores.dtype, describe(sizes), scores.shape[-1], slots, weighing)
        yield Request(site, {"scores": scores}, sizes)


ROUTE = Route("anychip.route", route)
