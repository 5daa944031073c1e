"""Reductions, scans and softmaxes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from anychip_hexagon.graph import LARGEST, Graph, Tensor, UnsupportedError, constant
from anychip_hexagon.listing import Type
from anychip_hexagon.rules.conversion import cast
from anychip_hexagon.rules.layers import product
from anychip_hexagon.rules.movement import around, permute, resized
from anychip_hexagon.rules.registry import RULES, rule

_LONGEST_SCAN = 2048


def reduce(g: Graph, op: str, x: Tensor, axes: Sequence[int] | None) -> Tensor:
    """ONNX's reduction `op`, which keeps the `axes`. Nothing guards its result."""
    x = x if x.shape else x.view(1)
    axes = sorted({axis % x.rank for axis in axes or range(x.rank)})
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    count = x.size // math.prod(shape)
    if axes[-1] - axes[0] < len(axes):
        x = x.view(math.prod(x.shape[: axes[0]]), count, math.prod(x.shape[axes[-1] + 1 :]))
    else:
        x = permute(g, x, [*(axis for axis in range(x.rank) if axis not in axes), *axes]).view(
            x.size // count, count, 1
        )
    if x.shape[2] == 1:
        x = x.view(*x.shape[:2])
    return g.node(op, [x, np.array([1])], x.dtype, resized(x.shape, 1, 1)).view(*shape)


@rule("aten.sum.dim_IntList")
def _sum(g: Graph, kind: Type, x: Tensor, axes: list[int] | None, *_: Any) -> Tensor:
    x = cast(g, x, kind.dtype)
    return g.in_range(
        reduce(g, "ReduceSum", x if x.is_float else _summable(g, x, x.size // math.prod(kind.shape)), axes)
    )


def _summable(g: Graph, x: Tensor, count: int) -> Tensor:
    """Guard integers, of which `count` are added. QNN 2.51 adds them in f32."""
    limit = 2**24 // count
    return g.require(x, -limit, limit, "a sum of integers may pass 2 ** 24, beyond which the NPU rounds it")


@rule("aten.mean.dim")
def _mean(g: Graph, kind: Type, x: Tensor, axes: list[int] | None, *_: Any) -> Tensor:
    return reduce(g, "ReduceMean", cast(g, x, kind.dtype), axes)


def _extreme(op: str, g: Graph, kind: Type, x: Tensor, axes: list[int], _: bool) -> Tensor:
    if x.infinite and op == "ReduceMax":
        return _peak(g, x, axes)
    return cast(g, reduce(g, op, cast(g, x, "i32") if x.dtype == "bool" else x, axes), kind.dtype)


RULES["aten.amax"], RULES["aten.amin"] = partial(_extreme, "ReduceMax"), partial(_extreme, "ReduceMin")


def _peak(g: Graph, x: Tensor, axes: list[int]) -> Tensor:
    """The greatest of some masked values. The node turns -inf into f16's least number."""
    peak = reduce(g, "ReduceMax", x.taken_as_finite(), axes)
    return g.require(peak, 1 - LARGEST, LARGEST, "all of a row is masked, or some of it is not a number")


@rule("aten._softmax")
def _softmax(g: Graph, kind: Type, x: Tensor, axis: int, _: bool) -> Tensor:
    if x.infinite and not x.absorbs:
        _peak(g, x, [axis])
    rows = permute(g, around(x.taken_as_finite(), axis), [0, 2, 1])
    return permute(g, g.node("Softmax", [rows], kind.dtype, rows.shape, axis=2), [0, 2, 1])


@rule("aten.cumsum")
def _cumulative_sum(g: Graph, kind: Type, x: Tensor, axis: int, _: Any) -> Tensor:
    """Floats are multiplied by a triangle of ones, since QNN 2.51's own scan rounds to f16 at every step."""
    x = around(cast(g, x, kind.dtype), axis)
    length = x.shape[1]
    if not x.is_float:
        return g.in_range(g.node("CumSum", [_summable(g, x, length), np.array(1)], x.dtype, x.shape))
    if length > _LONGEST_SCAN:
        raise UnsupportedError(f"the NPU scans at most {_LONGEST_SCAN} floats")
    rows, triangle = permute(g, x, [0, 2, 1]), constant(np.triu(np.ones((length, length))), "f16")
    return permute(g, g.in_range(product(g, rows, triangle)), [0, 2, 1])
