"""One linear layer of a mixture of experts: each token is multiplied by the matrices of the experts that it chose."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from anychip.core.records import replace
from anychip.core.shapes import Dim, TensorType
from anychip.kernels import sites
from anychip.kernels.launch import Declined, decline_long_window
from anychip.kernels.sites import Activation
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import TRACER, Tensor, functional, torch
from anychip.ops.base.request import Operand, Request, Stage, describe
from anychip.ops.linear import activate
from anychip.ops.round import on_codes

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op

Gate = Literal["none", "halves", "pairs"]
UNGATED = ("none", "silu", 0.0, 0.0)  # the last operands


def grouped_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, chosen: Tensor, shares: Tensor | None, experts: int,
    gate: Gate, activation: Activation, limit: float, shift: float,
) -> Tensor:  # fmt: skip
    """A grouped GEMM with its epilogue. `sites.GroupedLinear` describes the operands."""
    sums = (_by_every_expert if TRACER.get() else _by_chosen_experts)(_wide(x), weight, chosen.long(), experts)
    if bias is not None:
        sums = sums + _wide(bias).index_select(0, chosen.long().reshape(_pairs(chosen))).reshape(*sums.shape)
    return _finished(sums, shares, gate, activation, limit, shift).to(x.dtype)


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _pairs(x: Tensor) -> int:
    return x.shape[0] * x.shape[1]


def _by_chosen_experts(x: Tensor, weight: Tensor, chosen: Tensor, experts: int) -> Tensor:
    x, matrices = x.expand(*chosen.shape, -1), weight.unflatten(0, (experts, -1))
    sums = x.new_zeros(*chosen.shape, matrices.shape[1])
    for expert in torch.unique(chosen):
        sums[chosen == expert] = functional.linear(x[chosen == expert], _wide(matrices[expert]))
    return sums


def _by_every_expert(x: Tensor, weight: Tensor, chosen: Tensor, experts: int) -> Tensor:
    """The same sums with no size that depends on `chosen`, for a trace."""
    width = weight.shape[0] // experts
    every = functional.linear(x, _wide(weight)).reshape(_pairs(x) * experts, width)
    places = torch.arange(_pairs(x)).reshape(*x.shape[:2]) * experts + chosen
    return every.index_select(0, places.reshape(_pairs(chosen))).reshape(*chosen.shape, width)


def _finished(
    sums: Tensor, shares: Tensor | None, gate: Gate, activation: Activation, limit: float, shift: float
) -> Tensor:
    if gate != "none":
        first, second = sums.chunk(2, -1) if gate == "halves" else (sums[:, :, ::2], sums[:, :, 1::2])
        if limit:
            first, second = (torch.where(half > limit, limit, half) for half in (first, second.clamp(min=-limit)))
        sums = activate(activation, first) * (second + shift if shift else second)
    return sums if shares is None else (sums * shares.to(sums.dtype).unsqueeze(2)).sum(1, keepdim=True)


class GroupedLinear(Operator):
    """The operator `anychip.grouped_linear`."""

    types = "T[rows, _, inputs], T[_, inputs], T[_, _], i32[rows, slots], f32[rows, slots] -> T[rows, _, _]"
    label = "experts"

    def empty_results(self, *operands: Any) -> Any:
        x, weight, _, chosen, shares, experts, gate, *_ = operands
        outputs = weight.shape[0] // experts // (1 if gate == "none" else 2)
        return x.new_empty(x.shape[0], chosen.shape[1] if shares is None else 1, outputs)

    def requests(
        self, op: "Op", x: Operand, weight: Operand, bias: Operand, chosen: Operand, shares: Operand, experts: int,
        gate: Gate, activation: Activation, limit: float, shift: float,
    ) -> Iterator[Request | Declined]:  # fmt: skip
        (rows, slots), outputs = chosen.shape, op.result.shape[2]
        if not (weight.value.type.is_static and isinstance(slots, int)) or 0 in (slots, *weight.shape):
            yield Declined("the matrices or the number of chosen experts have a size that is dynamic or zero")
            return
        if declined := decline_long_window(weight.shape[1]):
            yield declined
            return
        assert isinstance(outputs, int)
        sizes = {"rows": rows}
        shape = x.dtype, describe(sizes), experts, slots, weight.shape[1], outputs
        site = sites.GroupedLinear(*shape, x.shape[1] != 1, bias is not None, combines=shares is not None)
        if gate != "none":
            site = replace(site, gate=gate, activation=activation, limit=limit, shift=shift)
        buffers = {"x": x, "weight": weight, "bias": bias, "chosen": chosen, "shares": shares}
        *_, request = on_codes(Request(site, buffers, sizes), x, weight)  # an input that is rounded stays in floats
        sorting = Request(sites.ExpertSort("i32", describe(sizes), experts, slots), {"chosen": chosen}, sizes)
        stages = [Stage(sorting, TensorType((rows, slots), "i32"), ("order", "groups"))]
        if shares is not None:
            products = replace(request, site=replace(request.site, stage="products"))  # type: ignore[call-arg]
            stages.append(Stage(products, TensorType((rows, slots, outputs), x.dtype), ("products", "descriptors")))
        yield replace(request, before=tuple(stages))

    def split(
        self, op: "Op", offer: Callable[..., Operand], x: Operand, weight: Operand, bias: Operand, chosen: Operand,
        shares: Operand, experts: int, gate: Gate, *options: Any,
    ) -> Any:  # fmt: skip
        if gate == "none" and shares is None:
            return None
        kind = TensorType((*chosen.shape, weight.shape[0] // experts), x.dtype)
        sums = offer(x, weight, bias, chosen, None, experts, *UNGATED, result=kind)
        return _finished(_wide(sums), shares, gate, *options).to(x.dtype)

    def cost(self, op: "Op") -> Dim:
        _, weight, _, chosen, shares, _, gate, *_ = op.args
        return 2 * weight.shape[1] * (1 if shares is None else chosen.shape[1]) * (1 if gate == "none" else 2)  # type: ignore[no-any-return]


GROUPED_LINEAR = GroupedLinear("anychip.grouped_linear", grouped_linear)
