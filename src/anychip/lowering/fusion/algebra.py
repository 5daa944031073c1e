"""Tensor operations that add nodes to a graph, with PyTorch's broadcasting and rounding."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from anychip.core.dtypes import FLOATS, NUMPY
from anychip.core.shapes import Dim, Shape, broadcast
from anychip.core.tolerances import SIXTEEN_BITS
from anychip.kernels.loops.indices import Index
from anychip.kernels.loops.nest import COMPARISONS, Combiner, Constant, Position
from anychip.lowering.fusion.nodes import Fill, Graph, Iota, Join, Node, Pointwise, Reduce, Reindex, Reshape, Slide

Number: TypeAlias = bool | int | float | Index
_EXACT = (
    "where",
    "neg",
    "abs",
    "relu",
    "floor",
    "ceil",
    "nearest",
    "minimum",
    "maximum",
)  # their results need no rounding
_MAX_PARTS = 12  # of one concatenation, so that a kernel can bind them all


class Algebra:
    """The operations on one graph."""

    def __init__(self) -> None:
        self.graph = Graph()

    def number(self, value: Number, dtype: str, shape: Shape = ()) -> Node:
        if isinstance(value, Index) and value.number is None:
            return self.cast(self.graph.add(Fill(shape, "i64", (), Position("i64", value))), dtype)
        with np.errstate(over="ignore"):
            held = np.array(value.number if isinstance(value, Index) else value).astype(NUMPY[dtype])
        return self.graph.add(Fill(shape, dtype, (), Constant(dtype, float(held) if dtype in FLOATS else int(held))))

    def iota(self, shape: Shape, axis: int) -> Node:
        return self.graph.add(Iota(shape, "i64", (), axis))

    def apply(self, op: str, *operands: Node | Number, dtype: str | None = None) -> Node:
        """Numbers take the type of the last tensor, but keep the precision of f32 in arithmetic on 16-bit floats."""
        common = next(each.dtype for each in operands[::-1] if isinstance(each, Node))
        given = "f32" if common in SIXTEEN_BITS and op not in (*COMPARISONS, "where") else common
        nodes = tuple(each if isinstance(each, Node) else self.number(each, given) for each in operands)
        dtype = dtype or ("bool" if op in COMPARISONS else common)
        node = self._pointwise(op, nodes, dtype)
        return self._pointwise("round", (node,), dtype) if dtype in SIXTEEN_BITS and op not in _EXACT else node

    def _pointwise(self, op: str, operands: tuple[Node, ...], dtype: str) -> Node:
        return self.graph.add(Pointwise(broadcast(*(each.shape for each in operands)), dtype, operands, op))

    def cast(self, x: Node, dtype: str) -> Node:
        if x.dtype == dtype:
            return x
        if isinstance(x, Fill) and isinstance(x.value, Constant) and (dtype in FLOATS or x.dtype not in FLOATS):
            return self.number(x.value.value, dtype, x.shape)
        if dtype == "bool":
            return self.apply("ne", x, 0)
        if dtype in SIXTEEN_BITS:
            return self._pointwise("round", (self.cast(x, "f32"),), dtype)
        if x.dtype in FLOATS and dtype in ("u8", "i8", "i16"):
            return self.cast(self.cast(x, "i32"), dtype)
        return self._pointwise("widen" if x.dtype in SIXTEEN_BITS and dtype == "f32" else "convert", (x,), dtype)

    def bitcast(self, x: Node, dtype: str) -> Node:
        return self._pointwise("bitcast", (x,), dtype)

    def reindex(self, x: Node, shape: Shape, axes: Sequence[Slide | int], *indices: Node) -> Node:
        if shape == x.shape and list(axes) == [Slide(axis) for axis in range(len(shape))]:
            return x
        return self.graph.add(Reindex(shape, x.dtype, (x, *indices), tuple(axes)))

    def copy(self, x: Node) -> Node:
        """A node of its own, which may be stored in another order."""
        return self.graph.add(Reshape(x.shape, x.dtype, (x,)))

    def expand(self, x: Node, shape: Shape) -> Node:
        extra = len(shape) - len(x.shape)
        return self.reindex(x, shape, [Slide(axis + extra) for axis in range(len(x.shape))])

    def along(self, x: Node, shape: Shape, changes: Mapping[int, Slide]) -> Node:
        """`x` with other indices along some axes."""
        return self.reindex(x, shape, [changes.get(axis, Slide(axis)) for axis in range(len(shape))])

    def reshape(self, x: Node, shape: Shape) -> Node:
        x = x.operands[0] if isinstance(x, Reshape) else x
        return x if x.shape == shape else self.graph.add(Reshape(shape, x.dtype, (x,)))

    def join(
        self, shape: Shape, axis: int, parts: Sequence[Node], ends: Sequence[Index], shifts: Sequence[Index]
    ) -> Node:
        """As `Join`, with an end for the last part too."""
        if len(parts) > _MAX_PARTS:
            groups = [slice(first, first + _MAX_PARTS) for first in range(0, len(parts), _MAX_PARTS)]
            starts, lasts = ([each[group][side] for group in groups] for each, side in ((shifts, 0), (ends, -1)))
            lengths = [(last - start).dim for start, last in zip(starts, lasts, strict=True)]
            if None in lengths:
                raise NotFusable
            inner = [
                self.join(with_size(shape, axis, length or 0), axis, parts[group], *moved)
                for group, start, length in zip(groups, starts, lengths, strict=True)
                for moved in [([index - start for index in each[group]] for each in (ends, shifts))]
            ]
            return self.join(shape, axis, inner, lasts, starts)
        if len(parts) == 1:
            return self.along(parts[0], shape, {})
        return self.graph.add(Join(shape, parts[0].dtype, tuple(parts), axis, tuple(ends[:-1]), tuple(shifts)))

    def reduce(self, combiner: Combiner, x: Node, axes: Sequence[int], of_parts: bool = False) -> Node:
        axes = tuple(axis for axis in axes if x.shape[axis] != 1)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        settled = of_parts and not isinstance(x.count, int)
        return self.graph.add(Reduce(shape, x.dtype, (x,), combiner, axes, 0, settled, of_parts)) if axes else x

    def reduce_like(self, model: Reduce, x: Node) -> Node:
        return self.graph.add(Reduce(model.shape, x.dtype, (x,), model.combiner, model.axes, model.chunk, True))


class NotFusable(Exception):
    """An op stays as it is, for IREE."""


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
