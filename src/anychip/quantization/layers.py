"""The layers that can be quantized, and their arithmetic in PyTorch, with and without the rounding."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from anychip.lowering.ir.graph import Op
from anychip.lowering.ir.sliding import Sliding
from anychip.lowering.passes.precision.quantize_weights import READERS, rounds_over
from anychip.weights.packing import LARGEST, LEAST_PEAK, Packed

_SHARING = {"row": (-1,), "pixel": (1,), "image": (1, 2, 3)}


@dataclass(frozen=True)
class Layer:
    kind: str  # "linear", "convolution" or "embedding"
    weight: str | None  # its name, unless it is computed
    module: str
    over: str = "row"
    sliding: Sliding | None = None
    groups: int = 1

    @staticmethod
    def of(op: Op) -> "Layer":
        facts = op.name.partition(".")[2], op.operands[READERS[op.name]].weight, op.origin.module
        if op.name == "anychip.convolution":
            return Layer(*facts, rounds_over(op), Sliding.of(op), op.attribute("groups"))
        return Layer(*facts)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.kind == "embedding":
            return functional.embedding(x, weight)
        if self.sliding is None:
            return functional.linear(x, weight)
        (top, left), (bottom, right) = self.sliding.before, self.sliding.after
        padded = functional.pad(x, (left, right, top, bottom))
        return functional.conv2d(padded, weight, None, self.sliding.stride, 0, self.sliding.dilation, self.groups)

    def rows(self, x: Tensor) -> Tensor:
        """With a column for each input or channel."""
        return (x.movedim(1, -1) if self.sliding else x).reshape(-1, x.shape[1 if self.sliding else -1])

    def inputs(self, x: Tensor, packed: Packed, slack: float | None = 0.0) -> Tensor:
        """What the packed weight is multiplied by. `slack` stretches the grid, which changes every rounding."""
        if packed.order is not None:
            x = x[..., torch.from_numpy(packed.order).long()]
        if not packed.packing.rounds:
            return x
        multipliers = None if packed.multipliers is None else torch.from_numpy(packed.multipliers)
        return rounded(x, multipliers, packed.packing.element, self.over, slack)


def rounded(x: Tensor, multipliers: Tensor | None, element: str, over: str, slack: float | None = 0.0) -> Tensor:
    """What `anychip.round` computes. With a `slack` of `None` it only multiplies."""
    if multipliers is not None:
        x = x * (multipliers if over == "row" else multipliers[:, None, None])
    if slack is None or not x.numel():
        return x
    scale = x.abs().amax(_SHARING[over], True).clamp(min=LEAST_PEAK) / LARGEST[element] * (1 + slack)
    levels = x / scale
    return (levels.to(torch.float8_e4m3fn).float() if element == "fp8" else levels.round_()).mul_(scale)
