"""Keep a norm's operands in f32.

In bf16, rounding a norm's input and weights costs as much accuracy as rounding all the products' operands.

Both are small beside those operands, so they stay in f32: the weights where they are the checkpoint's own, and the
input where it is a linear layer's result that nothing else reads.
"""

from anychip.core.records import replace
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import sole_producer
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("anychip.norm")
def widen_norms(op: Op, b: Builder) -> Value | None:
    if op.result.dtype != "bf16":
        return None
    x, *weights = op.args
    layer = sole_producer(x, "anychip.linear")
    if layer and x.dtype == "bf16" and not layer.attribute("gated"):
        return b.amend(op, b.amend(layer, *layer.args, result=x.type.of("f32")), *weights)
    derivations = {value: b.module.weights.get(value.weight) for value in weights if value}
    wide = {
        value: b.weight(f"{value.weight}.f32", replace(derivation, dtype="f32"))
        for value, derivation in derivations.items()
        if derivation and derivation.transform == "source" and derivation.dtype == "bf16"
    }
    return b.amend(op, x, *map(wide.get, weights)) if wide and len(wide) == len(derivations) else None
