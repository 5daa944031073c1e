# mypy: ignore-errors
"""The gate of a grouped product. In a tile, each gate's sum is followed by the sum that it multiplies."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.tiles import activate


@triton.jit
def weight_row(expert, number, OUTPUTS: tl.constexpr, GATE: tl.constexpr):
    """The row of the stacked matrices for an expert's sum of that `number`. Past its last sum, that one's."""
    SUMS: tl.constexpr = OUTPUTS if GATE is None else 2 * OUTPUTS
    number = tl.minimum(number, SUMS - 1)
    if GATE == "halves":
        number = number // 2 + number % 2 * OUTPUTS
    return expert.to(tl.int64) * SUMS + number


@triton.jit
def gated(sums, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr, NARROW: tl.constexpr):
    gate, factor = sums.reshape(sums.shape[0], sums.shape[1] // 2, 2).split()
    if LIMIT > 0:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        factor = tl.where(factor > LIMIT, LIMIT, tl.where(factor < -LIMIT, -LIMIT, factor))
    if SHIFT != 0:
        factor += SHIFT
    return activate(gate, ACTIVATION, NARROW) * factor
