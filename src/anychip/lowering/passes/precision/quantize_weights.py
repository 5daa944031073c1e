"""Layers read their weights' codes, and round their inputs where the packing says so."""

from collections.abc import Mapping
from dataclasses import dataclass

from anychip.core.program import Derivation
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass
from anychip.ops.convolution import CONVOLUTION, SlidingWindow
from anychip.ops.dequantize import PARTS
from anychip.ops.round import Over
from anychip.weights.packing import Packing

_LINEAR = ("anychip.linear", "anychip.grouped_linear")
READERS = {**dict.fromkeys(_LINEAR, 1), "anychip.convolution": 1, "aten.embedding": 0}  # and which is the weight


@dataclass(frozen=True)
class Replacement:
    """The packing and the parts that replace a float weight."""

    packing: Packing
    parts: Mapping[str, Derivation]  # with `multipliers` and `order`, if it has those


def part_name(weight: str, part: str) -> str:
    return f"{weight}:{part}"


def rounds_over(op: Op) -> Over:
    if op.name in _LINEAR:
        return "row"
    return "pixel" if CONVOLUTION.sliding(op) == SlidingWindow((1, 1)) else "image"


def quantize_weights(replacements: Mapping[str, Replacement]) -> Pass:
    def rule(op: Op, b: Builder) -> Value | None:
        weight = op.operands[READERS[op.name]]
        if (new := replacements.get(weight.weight or "")) is None:
            return None
        packing, kind = new.packing, weight.type
        parts = {
            part: b.weight(part_name(str(weight.weight), part), derivation) for part, derivation in new.parts.items()
        }
        x, inputs = op.operands[0], kind.shape[1]
        assert isinstance(inputs, int)
        if "order" in parts:
            x = b.aten("index_select", x, x.rank - 1, tensors.cast(b, parts["order"], "i64"), result=x.type)
        if op.name in _LINEAR and packing.padded(inputs) != inputs:
            x = tensors.pad(b, x, [(0, packing.padded(inputs) - inputs)], 0.0)
            kind = kind.shaped(kind.shape[0], packing.padded(inputs))
            if "multipliers" in parts:
                parts["multipliers"] = tensors.pad(b, parts["multipliers"], [(0, packing.padded(inputs) - inputs)], 0.0)
        packed = b.anychip(
            "dequantize", *map(parts.get, PARTS), result=kind, element=packing.element, group=packing.group
        )
        if op.name == "aten.embedding":
            return b.aten("embedding", packed, *op.operands[1:], result=op.result.type)
        if packing.rounds:
            options = {"element": packing.element, "over": rounds_over(op)}
            x = b.anychip("round", x, parts.get("multipliers"), result=x.type, **options)
        return b.amend(op, x, packed, *op.args[2:])

    return Pass("quantize_weights", frozenset(READERS), rule)
