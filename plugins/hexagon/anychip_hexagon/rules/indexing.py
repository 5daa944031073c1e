"""Reading and writing by indices. The program's own guards keep those in range."""

import math
from typing import Any

import numpy as np

from anychip_hexagon.graph import Graph, Tensor, UnsupportedError, constant
from anychip_hexagon.listing import Type
from anychip_hexagon.rules.arithmetic import apply
from anychip_hexagon.rules.conversion import cast
from anychip_hexagon.rules.logic import compare
from anychip_hexagon.rules.movement import around, concatenate, permute, resized
from anychip_hexagon.rules.registry import rule


@rule("aten.index_select")
def _select(g: Graph, kind: Type, x: Tensor, axis: int, index: Tensor) -> Tensor:
    x = around(x, axis)
    if x.shape[0] == 1:
        rows = x.view(*x.shape[1:])
        return g.node("Gather", [rows, index.view(index.size)], x.dtype, (index.size, x.shape[2]), axis=0)
    return g.node("Gather", [x, index.view(index.size)], x.dtype, resized(x.shape, 1, index.size), axis=1)


@rule("aten.embedding")
def _embedding(g: Graph, kind: Type, table: Tensor, index: Tensor, *_: Any) -> Tensor:
    return _select(g, kind, table, 0, index)


@rule("aten.gather")
def _gather(g: Graph, kind: Type, x: Tensor, axis: int, index: Tensor, _: bool) -> Tensor:
    places = [constant(each, "i64") for each in np.indices(index.shape or (1,), sparse=True)]
    places[axis] = index
    return _select(g, kind, x.view(x.size), 0, _flattened(g, places, x.shape or (1,)))


@rule("aten.index.Tensor")
def _index(g: Graph, kind: Type, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "u8") for index in used.values()):
        raise UnsupportedError("the NPU cannot index by a mask")
    sizes, first = [x.shape[axis] for axis in used], min(used)
    if max(used) - first >= len(used):  # as in NumPy, the axes of indices that are apart come first
        x, first = permute(g, x, [*used, *(axis for axis in range(x.rank) if axis not in used)]), 0
    places = [_wrapped(g, index, size) for index, size in zip(used.values(), sizes, strict=True)]
    merged = x.view(*x.shape[:first], math.prod(sizes), *x.shape[first + len(used) :])
    return _select(g, kind, merged, first, _flattened(g, places, tuple(sizes)))


@rule("aten.index_put")
def _put(g: Graph, kind: Type, x: Tensor, indices: list[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    """The frontend leaves only writes of a matrix's rows. Each row of the result is read from `x` or from `values`."""
    if accumulate or (rows := indices[0].value) is None:
        raise UnsupportedError("the NPU only overwrites, and only at places that do not depend on an input")
    places = np.arange(x.shape[0])
    places[rows] = x.shape[0] + np.arange(rows.size)
    return _select(g, kind, concatenate(g, [x, values], 0), 0, constant(places, "i32"))


def _wrapped(g: Graph, index: Tensor, size: int) -> Tensor:
    if index.value is not None:
        return constant(index.value % size, "i64")
    return g.pointwise("Where", compare(g, "Less", index, 0), apply(g, "Add", index, size), index)


def _flattened(g: Graph, places: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    """The row-major position of an element, from its place on each axis."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    pairs = list(zip(places, strides, strict=True))
    total = constant(sum(place.value * stride for place, stride in pairs if place.value is not None), "i64")
    for place, stride in pairs:
        if place.value is None:
            total = apply(g, "Add", apply(g, "Mul", cast(g, place, "i64"), stride), total)
    return total
