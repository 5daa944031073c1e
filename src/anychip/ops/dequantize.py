"""A quantized weight, made of the parts of a `Packing`.

Only linear layers, experts, convolutions and embeddings read it. They unpack it as they go, so it is never held whole.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, torch
from anychip.weights.packing import E2M1, PER_WORD, Element, Packing

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op, Value

PARTS = ("codes", "scales", "zeros", "sums")
_CHUNK = 1 << 20  # elements at a time, since each step makes a copy


def dequantize(
    codes: Tensor, scales: Tensor, zeros: Tensor | None = None, sums: Tensor | None = None,
    *, element: Element, group: int, shape: tuple[int, ...] = (),
) -> Tensor:  # fmt: skip
    """The values in f32. `shape` is that of the result, and is not stored. Only kernels need the `sums`."""
    outputs, inputs = shape[0], math.prod(shape[1:])
    values, step = codes.new_empty(outputs, inputs, dtype=torch.float32), max(_CHUNK // inputs, 1)
    for rows in (slice(top, top + step) for top in range(0, outputs, step)):
        values[rows] = _values(
            codes[rows], scales[rows], zeros if zeros is None else zeros[rows], element, group, inputs
        )
    return values.reshape(outputs, *shape[2:], shape[1]).movedim(-1, 1)


def _values(codes: Tensor, scales: Tensor, zeros: Tensor | None, element: Element, group: int, inputs: int) -> Tensor:
    def spread(by_group: Tensor) -> Tensor:
        wide = by_group.float()
        return wide.repeat_interleave(min(group, inputs), 1)[:, :inputs] if group else wide.unsqueeze(1)

    numbers = codes.contiguous().view(torch.float8_e4m3fn if element == "fp8" else torch.int8)
    if PER_WORD[element] == 8:
        numbers = torch.stack([numbers << 4 >> 4, numbers >> 4], -1).flatten(1)
    if element == "fp4":
        numbers = torch.from_numpy(E2M1).to(codes.device)[numbers.int()]
    values = numbers[:, :inputs].float()
    return (values if zeros is None else values - spread(zeros)) * spread(scales)


class Dequantize(Operator):
    """The operator `anychip.dequantize`."""

    types = "i32[outputs, _], float[outputs, *_], i8[outputs, *_], i32[outputs] -> float[outputs, *_]"
    fused_into_reader = True

    def attributes(self, op: "Op") -> dict[str, Any]:
        return super().attributes(op) | {"shape": op.result.shape}

    def expand(self, op: "Op", *operands: Any, **attributes: Any) -> None:
        return None


DEQUANTIZE = Dequantize("anychip.dequantize", dequantize)


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight of a program that is made by this op."""

    packing: Packing  # it never `rounds`: that is a property of the layer's input
    parts: dict[str, "Value"]

    @staticmethod
    def of(weight: "Value") -> "QuantizedWeight | None":
        op = weight.made_by(DEQUANTIZE.name)
        if op is None:
            return None
        parts = {name: value for name, value in zip(PARTS, op.args, strict=True) if value is not None}
        packing = Packing(op.attribute("element"), op.attribute("group"), parts["scales"].dtype, "zeros" in parts)
        return QuantizedWeight(packing, parts)
