"""Linear layers, matmuls, convolutions, pooling and norms. The NPU's sums are wider than f16."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anychip_hexagon.graph import Graph, Tensor, UnsupportedError, constant
from anychip_hexagon.listing import Type
from anychip_hexagon.rules.activations import activate
from anychip_hexagon.rules.arithmetic import add, check_factor, multiply
from anychip_hexagon.rules.movement import broadcast, permute, take
from anychip_hexagon.rules.registry import rule


def _rows(g: Graph, x: Tensor, matrix: Tensor) -> Tensor:
    """`x` with two axes, for multiplying by `matrix`.

    QNN 2.51 drops a reshape before a square constant matrix together with its inverse after it, even if the reshape
    changes the last axis. The result is then wrong.
    """
    rows = x.view(x.size // x.shape[-1], x.shape[-1])
    is_square = matrix.value is not None and matrix.size == x.shape[-1] ** 2
    return g.barrier(rows) if is_square and x.stored[-1:] != x.shape[-1:] else rows


def product(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`, with at least two axes. Nothing guards it."""
    if not x.is_float:
        raise UnsupportedError("the NPU multiplies only matrices of floats")
    x, y = check_factor(x.view(1, x.size) if x.rank == 1 else x), check_factor(y.view(y.size, 1) if y.rank == 1 else y)
    batch, (rows, depth), columns = np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2:], y.shape[-1]
    if y.size == depth * columns:
        sides = [_rows(g, x, y), y.view(depth, columns)]
    else:
        sides = [broadcast(g, m, batch + m.shape[-2:]).view(math.prod(batch), *m.shape[-2:]) for m in (x, y)]
    return g.node("MatMul", sides, x.dtype, (*sides[0].shape[:-1], columns)).view(*batch, rows, columns)


@rule("aten.matmul", "aten.bmm", "aten.mm")
def _matmul(g: Graph, kind: Type, x: Tensor, y: Tensor) -> Tensor:
    return g.in_range(product(g, x, y))


@rule("anychip.linear", "aten.linear")
def _linear(
    g: Graph, kind: Type, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None,
    *, activation: str | None = None, gated: bool = False,
) -> Tensor:  # fmt: skip
    outputs, depth = weight.shape
    if x.is_float and weight.value is not None and (bias is None or bias.value is not None):
        operands = [_rows(g, x, weight), check_factor(weight), *([bias] if bias else [])]
        y = g.in_range(g.node("Gemm", operands, kind.dtype, (x.size // depth, outputs), transB=1))
    else:
        y = g.in_range(product(g, x, permute(g, weight, [1, 0])))
        y = add(g, kind, y, bias) if bias else y
    if gated:
        first, second = (take(g, y, -1, range(start, start + outputs // 2)) for start in (0, outputs // 2))
        return multiply(g, kind, activate(g, activation, first), second)
    y = activate(g, activation, y).view(*kind.shape)
    return add(g, kind, y, residual) if residual else y


@rule("anychip.convolution")
def _convolution(
    g: Graph, kind: Type, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None,
    *, stride: list[int], dilation: list[int], before: list[int], after: list[int], groups: int,
    activation: str | None = None, residual_first: bool = False,
) -> Tensor:  # fmt: skip
    operands = [x, check_factor(weight), *([bias] if bias else [])]
    window = {"kernel_shape": weight.shape[2:], "strides": stride, "dilations": dilation, "pads": [*before, *after]}
    y = g.in_range(g.node("Conv", operands, kind.dtype, kind.shape, group=groups, **window))
    if residual is None:
        return activate(g, activation, y)
    if residual_first:
        return activate(g, activation, add(g, kind, y, residual))
    return add(g, kind, activate(g, activation, y), residual)


@rule("aten.convolution")
def _unfused_convolution(
    g: Graph, kind: Type, x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, _: list[int], groups: int,
) -> Tensor:  # fmt: skip
    if transposed or x.rank != 4:
        raise UnsupportedError("the NPU has only plain convolutions in two dimensions")
    window = {"stride": stride, "dilation": dilation, "before": padding, "after": padding}
    pairs: dict[str, Any] = {name: _pair(numbers) for name, numbers in window.items()}
    return _convolution(g, kind, x, weight, bias, None, groups=groups, **pairs)


def _pair(numbers: Sequence[int]) -> list[int]:
    return [numbers[0], numbers[-1]]


@rule("aten.max_pool2d")
def _max_pool(
    g: Graph, kind: Type, x: Tensor,
    taps: list[int], stride: list[int], padding: list[int], dilation: list[int], _: bool,
) -> Tensor:  # fmt: skip
    taps, stride, padding = _pair(taps), _pair(stride or taps), _pair(padding)
    if max(dilation) > 1:
        raise UnsupportedError("the NPU's pooling has no dilation")
    # As much padding as the last window needs, which covers `ceil_mode`.
    after = [max((kind.shape[2 + n] - 1) * stride[n] + taps[n] - x.shape[2 + n] - padding[n], 0) for n in (0, 1)]
    return g.node("MaxPool", [x], x.dtype, kind.shape, kernel_shape=taps, strides=stride, pads=[*padding, *after])


@rule("aten.avg_pool2d")
def _mean_pool(
    g: Graph, kind: Type, x: Tensor, taps: list[int], stride: list[int], padding: list[int], *_: Any
) -> Tensor:
    window = {"kernel_shape": _pair(taps), "strides": _pair(stride or taps), "pads": 2 * _pair(padding)}
    return g.in_range(g.node("AveragePool", [x], x.dtype, kind.shape, count_include_pad=1, **window))


@rule("anychip.norm")
def _norm(
    g: Graph, kind: Type, x: Tensor, weight: Tensor | None, bias: Tensor | None, *, epsilon: float, centered: bool
) -> Tensor:
    """QNN 2.51 would fuse a sum before it, and misread an operand of that which is broadcast over the batch."""
    rows = g.barrier(x.view(x.size // x.shape[-1], x.shape[-1]))
    fused = all(each is None or each.value is not None for each in (weight, bias))
    operands = [rows, weight if weight and fused else constant(np.ones(x.shape[-1]), "f16")]
    operands += [bias] if bias and fused and centered else []
    op = "LayerNormalization" if centered else "RMSNormalization"
    y = g.in_range(g.node(op, operands, kind.dtype, rows.shape, axis=1, epsilon=epsilon))
    y = multiply(g, kind, y, weight) if weight and not fused else y
    return add(g, kind, y, bias) if bias and len(operands) < 3 else y
