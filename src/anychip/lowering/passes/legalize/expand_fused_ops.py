"""The plain form of each `anychip` op, for the sites that no kernel took. Everything is computed in at least f32."""

import math
from collections.abc import Callable

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.ir.sliding import Sliding
from anychip.lowering.ir.tensors import elementwise


@rewrites("anychip.linear", "anychip.attention", "anychip.norm", "anychip.convolution", "anychip.rotary")
def expand_fused_ops(op: Op, b: Builder) -> Value:
    wide = "f64" if op.result.dtype == "f64" else "f32"
    operands = [x if x is None or x.dtype == "bool" else tensors.cast(b, x, wide) for x in op.args]
    return tensors.cast(b, _EXPANSIONS[op.name](op, b, *operands), op.result.dtype)


def _linear(op: Op, b: Builder, x: Value, weight: Value, bias: Value | None, residual: Value | None) -> Value:
    y = tensors.batched_matmul(b, x, tensors.transposed(b, weight))
    return finish_layer(op, b, y if bias is None else tensors.add(b, y, bias), residual)


def _convolution(op: Op, b: Builder, x: Value, weight: Value, bias: Value | None, residual: Value | None) -> Value:
    sliding = Sliding.of(op)
    x, padding = (x, sliding.before) if sliding.before == sliding.after else (sliding.padded(b, x, 0.0), (0, 0))
    settings = sliding.stride, padding, sliding.dilation, False, (0, 0), op.attribute("groups")
    y = b.aten("convolution", x, weight, bias, *settings, result=op.result.type.of(x.dtype))
    return finish_layer(op, b, y, residual)


def finish_layer(op: Op, b: Builder, y: Value, residual: Value | None) -> Value:
    """What follows the bias of a linear layer or a convolution."""
    if op.attribute("gated"):
        return gate(b, op.attribute("activation"), y)
    if residual is not None and op.attribute("residual_first"):
        y, residual = tensors.add(b, y, residual), None
    y = tensors.activate(b, op.attribute("activation"), y)
    return y if residual is None else tensors.add(b, y, residual)


def gate(b: Builder, activation: str, both: Value) -> Value:
    """The activation of the first half of the last axis, times the second half."""
    first, second = _halves(b, both)
    return elementwise(b, "mul.Tensor", tensors.activate(b, activation, first), second)


def _halves(b: Builder, x: Value) -> list[Value]:
    width = x.shape[-1]
    assert isinstance(width, int)
    return [tensors.narrow(b, x, x.rank - 1, start, width // 2) for start in (0, width // 2)]


def _attention(op: Op, b: Builder, q: Value, k: Value, v: Value, mask: Value | None) -> Value:
    k, v = (tensors.repeat_heads(b, x, q.shape[1]) for x in (k, v))
    scores = elementwise(b, "mul.Scalar", tensors.batched_matmul(b, q, tensors.transposed(b, k)), op.attribute("scale"))
    if cap := op.attribute("softcap"):
        scores = elementwise(b, "mul.Scalar", elementwise(b, "tanh", elementwise(b, "div.Scalar", scores, cap)), cap)
    fill = op.attribute("fill")
    if mask is not None and mask.dtype != "bool":
        scores = tensors.add(b, scores, mask)
        mask = elementwise(b, "ne.Scalar", mask, -math.inf, dtype="bool") if fill else None
    if mask is not None:
        scores = tensors.where(b, mask, scores, fill or -math.inf, q.dtype)
    queries, keys = tensors.unsqueeze(b, tensors.arange(b, q.shape[2]), 1), tensors.arange(b, k.shape[2])
    if window := op.attribute("window"):
        near = elementwise(b, "gt.Tensor", elementwise(b, "add.Scalar", keys, window, 1), queries, dtype="bool")
        scores = tensors.where(b, near, scores, -math.inf, q.dtype)
    if op.attribute("causal"):
        scores = tensors.where(b, elementwise(b, "le.Tensor", keys, queries, dtype="bool"), scores, -math.inf, q.dtype)
    peak = tensors.reduce_last(b, "amax", scores)
    empty = elementwise(b, "eq.Scalar", peak, -math.inf, dtype="bool")
    weights = elementwise(
        b, "exp", elementwise(b, "sub.Tensor", scores, tensors.where(b, empty, 0.0, peak, q.dtype), 1)
    )
    result = elementwise(
        b, "div.Tensor", tensors.batched_matmul(b, weights, v), tensors.reduce_last(b, "sum.dim_IntList", weights)
    )
    return tensors.where(b, empty, 0.0 if op.attribute("empty_rows") == "zero" else math.nan, result, q.dtype)


def _rotary(op: Op, b: Builder, x: Value, cos: Value, sin: Value) -> Value:
    first, second = _halves(b, x)
    turned = b.aten("cat", [elementwise(b, "neg", second), first], 3, result=x.type)
    return tensors.add(b, elementwise(b, "mul.Tensor", x, cos), elementwise(b, "mul.Tensor", turned, sin))


def _norm(op: Op, b: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    def mean(values: Value) -> Value:
        return elementwise(b, "div.Scalar", tensors.reduce_last(b, "sum.dim_IntList", values), x.shape[-1])

    if op.attribute("centered"):
        x = elementwise(b, "sub.Tensor", x, mean(x), 1)
    variance = elementwise(b, "add.Scalar", mean(elementwise(b, "mul.Tensor", x, x)), op.attribute("epsilon"), 1)
    y = elementwise(b, "mul.Tensor", x, elementwise(b, "rsqrt", variance))
    y = y if weight is None else elementwise(b, "mul.Tensor", y, weight)
    return y if bias is None else tensors.add(b, y, bias)


_EXPANSIONS: dict[str, Callable[..., Value]] = {
    "anychip.linear": _linear,
    "anychip.attention": _attention,
    "anychip.norm": _norm,
    "anychip.rotary": _rotary,
    "anychip.convolution": _convolution,
}
