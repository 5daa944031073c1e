"""Layer norm and RMS norm, as ops or written out, become `anychip.norm(x, weight, bias)` on the last axis."""

from collections.abc import Iterator

import numpy as np

from anychip.core.dtypes import FLOATS
from anychip.core.shapes import product
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import CASTS, is_last_axis, sole_producer, uniform
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("aten.layer_norm", "aten.rms_norm", "aten.mul.Tensor", "aten.add.Tensor")
def fuse_norm(op: Op, b: Builder) -> Value | None:
    if op.result.dtype not in FLOATS:
        return None
    if op.name == "aten.mul.Tensor":
        return _weighted(op, b, *op.operands) or _weighted(op, b, *op.operands[::-1])
    if op.name == "aten.add.Tensor":
        x, y, alpha = op.args
        return (_shifted(op, b, x, y) or _shifted(op, b, y, x)) if alpha == 1 else None
    if op.name == "aten.layer_norm":
        x, axes, weight, bias, epsilon, _ = op.args
    else:
        (x, axes, weight, epsilon), bias = op.args, None
        epsilon = float(np.finfo("f8" if x.dtype == "f64" else "f4").eps) if epsilon is None else epsilon
    shape = op.result.shape  # which may be known better than that of `x`
    outer, width = shape[: -len(axes)], product(shape[-len(axes) :])
    weight, bias = (None if value is None else tensors.view(b, value, width) for value in (weight, bias))
    rows = tensors.view(b, x, *outer, width)
    result = b.anychip(
        "norm", rows, weight, bias, result=rows.type, epsilon=float(epsilon), centered=op.name == "aten.layer_norm"
    )
    return tensors.view(b, result, *shape)


def _weighted(op: Op, b: Builder, weight: Value, normed: Value) -> Value | None:
    """`weight * (x / sqrt(mean(x ** 2) + epsilon))`, where `x` may be widened first and narrowed before the weight."""
    if cast := sole_producer(normed, *CASTS):
        normed = cast.operands[0]
    scaling = sole_producer(normed, "aten.mul.Tensor", "aten.div.Tensor")
    if scaling is None or weight.type != op.result.type.shaped(*op.result.shape[-1:]):
        return None
    for x, variance in _divisions(scaling):
        if (epsilon := _epsilon(x, variance)) is None:
            continue
        difference = x.made_by("aten.sub.Tensor")
        centered = bool(difference and difference.args[::2] == [_averaged(difference.operands[1]), 1])
        x = difference.operands[0] if difference and centered else x
        if (widening := x.made_by(*CASTS)) and x.dtype == "f32" and widening.operands[0].type == op.result.type:
            x = widening.operands[0]
        if x.type == op.result.type:
            return b.anychip("norm", x, weight, None, result=x.type, epsilon=float(epsilon), centered=centered)
    return None


def _divisions(op: Op) -> Iterator[tuple[Value, Value]]:
    """Each `x` and `y` for which `op` is `x / sqrt(y)`."""
    divides = op.name == "aten.div.Tensor"
    for x, factor in [op.operands] if divides else [op.operands, op.operands[::-1]]:
        inverse = None if divides else factor.made_by("aten.reciprocal", "aten.div.Tensor")
        if inverse and [uniform(dividend) for dividend in inverse.operands[:-1]] in ([], [1]):
            factor = inverse.operands[-1]
        if root := factor.made_by("aten.sqrt" if divides or inverse else "aten.rsqrt"):
            yield x, root.operands[0]


def _epsilon(x: Value, variance: Value) -> float | None:
    shift = variance.made_by("aten.add.Scalar")
    squares = shift and shift.args[2] == 1 and _averaged(shift.operands[0])
    square = squares and squares.made_by("aten.pow.Tensor_Scalar", "aten.mul.Tensor")
    if not shift or not square or square.args != [x, 2 if "pow" in square.name else x]:
        return None
    return uniform(shift.args[1])


def _averaged(value: Value) -> Value | None:
    """The tensor that `value` holds the mean of each row of."""
    mean = value.made_by("aten.mean.dim")
    return mean.operands[0] if mean and is_last_axis(mean.args[1], value.rank) and mean.args[2] else None


def _shifted(op: Op, b: Builder, normed: Value, bias: Value) -> Value | None:
    norm = sole_producer(normed, "anychip.norm")
    if norm is None or norm.args[1] is None or norm.args[2] is not None or not norm.attribute("centered"):
        return None
    return b.amend(norm, *norm.args[:2], bias) if bias.type == norm.operands[1].type else None
