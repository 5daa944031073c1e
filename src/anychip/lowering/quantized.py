"""Read the two ops of quantization.

`anychip.dequantize(codes, scales, zeros, sums)` is a weight, made of the parts of a `Packing`. Only linear layers,
convolutions and embeddings read it, and it is never computed on its own.

`anychip.round(x, multipliers)` is `x * multipliers`, rounded to the nearest value of `element` times a scale. `over`
says what shares a scale: a "row" of the last axis, a "pixel", or an "image".
"""

from dataclasses import dataclass

from anychip.lowering.ir.graph import Value
from anychip.weights.packing import Packing

DEQUANTIZE, ROUND = "anychip.dequantize", "anychip.round"
PARTS = ("codes", "scales", "zeros", "sums")


@dataclass(frozen=True)
class Quantized:
    packing: Packing  # it never `rounds`: that is a property of the layer's input
    parts: dict[str, Value]

    @staticmethod
    def of(weight: Value) -> "Quantized | None":
        op = weight.made_by(DEQUANTIZE)
        if op is None:
            return None
        parts = {name: value for name, value in zip(PARTS, op.args, strict=True) if value is not None}
        packing = Packing(op.attribute("element"), op.attribute("group"), parts["scales"].dtype, "zeros" in parts)
        return Quantized(packing, parts)
