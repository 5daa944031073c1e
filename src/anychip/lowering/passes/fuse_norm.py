"""Layer norm, RMS norm, and RMS norm written out, become `anychip.norm(x, weight, bias)` on the last axis."""

import numpy as np

from anychip.dtypes import FLOATS
from anychip.lowering import tensors
from anychip.lowering.ir import Op, Value
from anychip.lowering.matching import CASTS, is_last_axis, sole_producer, uniform
from anychip.lowering.rewriter import Builder, rewrites
from anychip.lowering.shapes import product


@rewrites("aten.layer_norm", "aten.rms_norm", "aten.mul.Tensor")
def fuse_norm(op: Op, b: Builder) -> Value | None:
    if op.result.dtype not in FLOATS:
        return None
    if op.name == "aten.mul.Tensor":
        return _weighted_rms(op, b, *op.operands) or _weighted_rms(op, b, *op.operands[::-1])
    if op.name == "aten.layer_norm":
        x, axes, weight, bias, epsilon, _ = op.args
    else:
        (x, axes, weight, epsilon), bias = op.args, None
        epsilon = float(np.finfo("f8" if x.dtype == "f64" else "f4").eps) if epsilon is None else epsilon
    outer, width = x.shape[: -len(axes)], product(x.shape[-len(axes) :])
    weight, bias = (None if value is None else tensors.view(b, value, width) for value in (weight, bias))
    rows = tensors.view(b, x, *outer, width)
    result = b.anychip(
        "norm", rows, weight, bias, result=rows.type, epsilon=float(epsilon), centered=op.name == "aten.layer_norm"
    )
    return tensors.view(b, result, *x.shape)


def _weighted_rms(op: Op, b: Builder, weight: Value, normed: Value) -> Value | None:
    """`weight * (x * rsqrt(mean(x ** 2) + epsilon))`, where `x` may be widened first and narrowed before the weight."""
    if cast := sole_producer(normed, *CASTS):
        normed = cast.operands[0]
    scaling = sole_producer(normed, "aten.mul.Tensor")
    if scaling is None or weight.type != op.result.type.shaped(*op.result.shape[-1:]):
        return None
    for x, factor in (scaling.operands, scaling.operands[::-1]):
        if (epsilon := _rms_epsilon(x, factor)) is not None:
            if (widening := x.made_by(*CASTS)) and x.dtype == "f32" and widening.operands[0].type == op.result.type:
                x = widening.operands[0]
            if x.type == op.result.type:
                return b.anychip("norm", x, weight, None, result=x.type, epsilon=float(epsilon), centered=False)
    return None


def _rms_epsilon(x: Value, factor: Value) -> float | None:
    root = factor.made_by("aten.rsqrt")
    shift = root and root.operands[0].made_by("aten.add.Scalar")
    mean = shift and shift.args[2] == 1 and shift.operands[0].made_by("aten.mean.dim")
    if not shift or not mean or not is_last_axis(mean.args[1], x.rank) or not mean.args[2]:
        return None
    square = mean.operands[0].made_by("aten.pow.Tensor_Scalar", "aten.mul.Tensor")
    if square is None or square.args != [x, 2 if "pow" in square.name else x]:
        return None
    return uniform(shift.args[1])
