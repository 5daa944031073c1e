"""The short depthwise convolution of recurrent layers. `sites.CausalConvolution` describes the operands."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from anychip.core.shapes import Dim
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, functional, torch
from anychip.ops.base.request import Operand, Request, describe, strided
from anychip.ops.base.runs import RUNS, membership, saved

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op

_STATES = "T[slots, reach, channels]"
Activation = Literal["identity", "silu"]


def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, runs: Tensor, saves: Tensor,
    activation: Activation, dilation: int = 1,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The new states, and each token's result. Compiled code changes the old states in place."""
    (tokens, channels), (slots, reach, _) = x.shape, states.shape
    inside, offset, slot = membership(runs, tokens)
    numbers, rows = torch.arange(tokens, device=x.device), states.reshape(slots * reach, channels)

    def earlier(distance: int) -> Tensor:
        """For each token, the input that came so long before it."""
        is_new = offset >= distance
        old = rows.index_select(0, torch.where(is_new, 0, slot * reach + offset + (reach - distance)))
        new = x.index_select(0, (numbers - distance).clamp(min=0))
        return torch.where(is_new.unsqueeze(1), new, torch.where((slot > 0).unsqueeze(1), old, 0.0))

    inputs = [*map(earlier, range(reach, 0, -1)), x]
    out = _weighed(inputs[::dilation], weight, bias, activation)
    latest = torch.cat([each.unsqueeze(1) for each in inputs[1:]], 1)
    return saved(states, states, saves.long(), latest), torch.where(inside.unsqueeze(1), out, 0.0)


def _weighed(inputs: list[Tensor], weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """The result, from the inputs of each tap."""
    wide = torch.float64 if weight.dtype == torch.float64 else torch.float32
    taps = weight.to(wide).mT.chunk(weight.shape[1], 0)
    first, *others = (each.to(wide) * tap for each, tap in zip(inputs, taps, strict=True))
    total = sum(others, first if bias is None else first + bias.to(wide))
    return (functional.silu(total) if activation == "silu" else total).to(weight.dtype)


class CausalConvolution(Operator):
    """The operator `anychip.causal_convolution`."""

    types = f"T[tokens, channels], T[channels, _], T[channels], {_STATES}, {RUNS} -> {_STATES}, T[tokens, channels]"
    label, strided = "convolution", True

    def simulate(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, runs: Tensor, saves: Tensor,
        activation: Activation, dilation: int = 1,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """Run by run, on views of its state and its inputs."""
        kept, out, reach = states.clone(), torch.zeros_like(x), states.shape[1]
        for first, count, slot in runs.tolist():
            every = torch.cat([states[slot] if slot else torch.zeros_like(states[0]), x[first : first + count]])
            inputs = [every[start : start + count] for start in range(0, reach + 1, dilation)]
            out[first : first + count] = _weighed(inputs, weight, bias, activation)
            for end, save in enumerate(saves[first : first + count].tolist(), 1):
                if save:
                    kept[save] = every[end : end + reach]
        return kept, out

    def requests(
        self, op: "Op", x: Operand, weight: Operand, bias: Operand, states: Operand, runs: Operand, saves: Operand,
        activation: Activation, dilation: int,
    ) -> Iterator[Request | Declined]:  # fmt: skip
        if not weight.value.type.is_static or 0 in weight.shape or 0 in states.shape:
            yield Declined("its weight is dynamic or empty, or it has one tap")
            return
        sizes = {"tokens": x.shape[0], "runs": runs.shape[0]}
        buffers = {"x": strided("x", x.unsqueeze(0).unsqueeze(0), sizes), "weight": weight, "bias": bias}
        options: dict[str, Any] = {"bias": bias is not None, "silu": activation == "silu", "dilation": dilation}
        site = sites.CausalConvolution(x.dtype, describe(sizes), *weight.shape, **options)
        if site.reach != states.shape[1]:
            yield Declined(f"its states have {states.shape[1]} inputs, not {site.reach}")
            return
        yield Request(site, buffers | {"run_list": runs, "saves": saves}, sizes, into=states)

    def cost(self, op: "Op") -> Dim:
        return 3 * op.operands[0].shape[0]


CAUSAL_CONVOLUTION = CausalConvolution("anychip.causal_convolution", causal_convolution)
