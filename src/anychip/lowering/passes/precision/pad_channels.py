"""A convolution that is to be quantized gets channels of zeros, so that each tap's codes fill whole words."""

from collections.abc import Collection

from anychip.core.program import Derivation
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass
from anychip.weights.packing import PER_WORD


def pad_channels(weights: Collection[str]) -> Pass:
    def rule(op: Op, b: Builder) -> Value | None:
        x, weight, *others = op.args
        if weight.weight not in weights or not (missing := -weight.shape[1] % PER_WORD["int8"]):
            return None
        source, shape = b.module.weights[weight.weight], (weight.shape[0], weight.shape[1] + missing, *weight.shape[2:])
        padded = b.weight(f"{weight.weight}+zeros", Derivation("pad", source.dtype, shape, (source,), {"shape": shape}))
        return b.amend(op, tensors.pad(b, x, [(0, missing), (0, 0), (0, 0)], 0.0), padded, *others)

    return Pass("pad_channels", frozenset({"anychip.convolution"}), rule)
