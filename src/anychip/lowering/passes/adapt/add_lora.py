"""Linear layers get a LoRA term. It reads the input from before quantization, and precedes the activation."""

from collections.abc import Sequence

from anychip.core.lora import AdaptedLayer
from anychip.core.shapes import parts
from anychip.lowering.ir import strides, tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass
from anychip.lowering.passes.precision.quantize_weights import part_name
from anychip.ops.dequantize import QuantizedWeight
from anychip.ops.round import ROUND


def weight_name(weight: Value) -> str | None:
    """That of a weight, or of its codes."""
    return quantized.parts["codes"].weight if (quantized := QuantizedWeight.of(weight)) else weight.weight


def float_name(name: str) -> str:
    """The name that such a weight had before it was quantized."""
    return name.removesuffix(part_name("", "codes"))


def add_lora(layers: Sequence[AdaptedLayer], max_rank: int, first: int) -> Pass:
    """The function's arguments from `first` on are the list of ranks, the list of tiles, and each layer's pool."""
    numbers = {layer.weight: number for number, layer in enumerate(layers)}

    def rule(op: Op, b: Builder) -> Value | None:
        x, weight, bias, residual = op.args
        if (number := numbers.get(weight_name(weight) or "")) is None:
            return None
        layer, (rank_list, tile_list, *pools) = layers[number], b.module.arguments[first:]
        activation, gated = op.attribute("activation"), op.attribute("gated") or None
        kind = op.result.type.shaped(*x.shape[:-1], weight.shape[0])
        sums = b.amend(op, x, weight, bias, None if activation else residual, result=kind, activation=None, gated=None)
        given = _unquantized(x, layer)
        operands = sums, given, pools[number], rank_list, tile_list
        options = {"widths": layer.widths, "max_rank": max_rank, "activation": activation, "gated": gated}
        y = b.anychip("lora", *operands, result=op.result.type, beside=_reads(x, given) or None, **options)
        return tensors.add(b, y, tensors.cast(b, residual, y.dtype)) if activation and residual else y

    return Pass("add_lora", frozenset({"anychip.linear"}), rule, once=True)


def _reads(x: Value, given: Value) -> bool:
    """Whether a layer on `x` reads the memory of `given`. For alignment, it may get a padded or a moved copy."""
    rounding = x.made_by(ROUND.name)
    is_aligned = parts(given.shape[-1])[0] % 32 == 0 and not strides.may_be_misaligned(given, 16)
    return is_aligned and given == (rounding.operands[0] if rounding else x)


def _unquantized(x: Value, layer: AdaptedLayer) -> Value:
    """The input without what `quantize_weights` has done to it."""
    if rounding := x.made_by(ROUND.name):
        x = rounding.operands[0]
    if x.shape[-1] != layer.inputs and (padding := x.made_by("aten.constant_pad_nd")):
        x = padding.operands[0]
    ordering = x.made_by("aten.index_select")
    cast = ordering and ordering.operands[2].made_by("aten.to.dtype")
    order = part_name(float_name(layer.weight), "order")
    return ordering.operands[0] if ordering and cast and cast.operands[0].weight == order else x
