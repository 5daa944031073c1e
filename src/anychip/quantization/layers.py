"""The layers that can be quantized, and their arithmetic in PyTorch, with and without the rounding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anychip.lowering.ir.graph import Op
from anychip.lowering.passes.precision.quantize_weights import READERS, rounds_over
from anychip.ops.convolution import CONVOLUTION, SlidingWindow, convolution
from anychip.ops.linear import linear
from anychip.ops.round import Over, rounded
from anychip.weights.packing import PackedWeight


@dataclass(frozen=True)
class Layer:
    """A linear layer, a convolution or an embedding of a program."""

    kind: str  # "linear", "grouped_linear", "convolution" or "embedding"
    weight: str | None  # its name, unless it is computed
    module: str
    over: Over = "row"
    sliding: SlidingWindow | None = None
    groups: int = 1

    @staticmethod
    def of(op: Op) -> "Layer":
        facts = op.name.partition(".")[2], op.operands[READERS[op.name]].weight, op.origin.module
        if op.name == CONVOLUTION.name:
            return Layer(*facts, rounds_over(op), CONVOLUTION.sliding(op), op.attribute("groups"))
        return Layer(*facts)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """The layer's result without the bias and all that follows it. For experts, that of every one."""
        if (window := self.sliding) is None:
            return (functional.embedding if self.kind == "embedding" else linear)(x, weight)
        return convolution(
            x,
            weight,
            stride=window.stride,
            dilation=window.dilation,
            before=window.before,
            after=window.after,
            groups=self.groups,
        )

    def rows(self, x: Tensor) -> Tensor:
        """The input as a matrix, with a column for each input or channel."""
        return (x.movedim(1, -1) if self.sliding else x).reshape(-1, x.shape[1 if self.sliding else -1])

    def inputs(self, x: Tensor, packed: PackedWeight, slack: float | None = 0.0) -> Tensor:
        """The input as the packed weight meets it. `slack` stretches the grid, which changes every rounding."""
        if packed.order is not None:
            x = x[..., torch.from_numpy(packed.order).long()]
        if not packed.packing.rounds:
            return x
        multipliers = None if packed.multipliers is None else torch.from_numpy(packed.multipliers)
        element: Any = packed.packing.element
        return rounded(x, multipliers, element=element, over=self.over, slack=slack)
