"""Attention, as `anychip.attention` defines it."""

import math

import numpy as np

from anychip_hexagon.graph import LARGEST, Graph, Tensor, constant
from anychip_hexagon.listing import Type
from anychip_hexagon.rules.arithmetic import apply, multiply
from anychip_hexagon.rules.layers import product
from anychip_hexagon.rules.logic import compare, where
from anychip_hexagon.rules.movement import permute
from anychip_hexagon.rules.reductions import reduce
from anychip_hexagon.rules.registry import rule

# A score that is hidden is less than one that is filled, and that is far less than one with the least bias.
_LARGEST_SCORE, _LEAST_BIAS, _LEAST_FILL, _HIDDEN = 10_000.0, -30_000.0, -60_000.0, -LARGEST


@rule("anychip.attention")
def _attention(
    g: Graph, kind: Type, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
    *, scale: float, causal: bool, window: int, softcap: float, fill: float, empty_rows: str,
) -> Tensor:  # fmt: skip
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    grouped = batch, kv_heads, heads // kv_heads * queries  # the heads that share keys are more rows
    scores = product(g, multiply(g, kind, q, scale).view(*grouped, size), permute(g, k, [0, 1, 3, 2]))
    g.require(scores, -_LARGEST_SCORE, _LARGEST_SCORE, "a score is too large for f16")
    scores = scores.view(batch, heads, queries, keys)
    if softcap:
        scores = apply(g, "Mul", g.pointwise("Tanh", multiply(g, kind, scores, 1 / softcap)), softcap)
    distance = np.arange(queries)[:, None] - np.arange(keys)
    near = (distance >= (0 if causal else -keys)) & (distance < (window or queries))
    visible = None if near.all() else constant(near, "bool")
    if mask and mask.is_float:
        scores = _biased(g, kind, scores, mask, visible, fill)
    elif mask:
        scores = where(g, kind, mask, scores, max(fill, _LEAST_FILL) if fill and math.isfinite(fill) else _HIDDEN)
    scores = where(g, kind, visible, scores, _HIDDEN) if visible else scores
    weights = g.node("Softmax", [scores], kind.dtype, scores.shape, axis=3)
    result = g.in_range(product(g, weights.view(*grouped, keys), v)).view(*kind.shape)
    if not (mask and (mask.infinite or not mask.is_float)) and near.any(1).all():
        return result
    peak = reduce(g, "ReduceMax", scores, [3])
    if empty_rows == "nan" or (mask and not mask.absorbs and any(map(math.isfinite, mask.masks))):
        g.require(peak, _LEAST_FILL, math.inf, "a query sees no key")
        return result
    return where(g, kind, compare(g, "Greater", peak, _HIDDEN), result, 0.0)


def _biased(g: Graph, kind: Type, scores: Tensor, mask: Tensor, visible: Tensor | None, fill: float) -> Tensor:
    """The scores under a mask of floats. Adding that as it is could overflow, or round the scores away."""
    raw = mask.taken_as_finite()
    marks_fill = bool(fill) and math.isfinite(fill)  # by +inf
    filled = compare(g, "Greater", raw, LARGEST) if marks_fill else None
    bias = apply(g, "Max", where(g, kind, filled, 0.0, raw) if filled else raw, _HIDDEN)
    g.require(bias, -math.inf, _LARGEST_SCORE, "its mask is too large for f16")
    if not filled:  # a softmax allows each row's greatest bias to be zero. Halves cannot overflow.
        half = apply(g, "Mul", where(g, kind, visible, bias, _HIDDEN) if visible else bias, 0.5)
        half = apply(g, "Sub", half, reduce(g, "ReduceMax", half, [-1]))
        bias = apply(g, "Mul", apply(g, "Max", half, _LEAST_BIAS / 2), 2.0)
    scores = apply(g, "Add", scores, apply(g, "Max", bias, _LEAST_BIAS) if filled else bias)
    scores = where(g, kind, filled, max(fill, _LEAST_FILL), scores) if filled else scores
    masked = _LEAST_FILL if mask.absorbs else _HIDDEN
    return where(g, kind, compare(g, "Less", raw, -LARGEST), masked, scores) if mask.infinite else scores
