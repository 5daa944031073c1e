"""The `Graph`: a builder of ONNX nodes, within what the NPU computes correctly.

The NPU has f16, i32 and bool, and at most five axes. Its integers saturate. Its arithmetic reads an infinity or a NaN
as a number just above f16's range, so an overflow may vanish in the next op. *Guards* therefore watch each value that
could leave its range, and a call in which one does is refused.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct, structs

from anychip_hexagon.listing import FLOATS, NUMPY, Array, Shape

MAX_RANK = 5
LARGEST, SMALLEST = 65504.0, 2.0**-14  # of the normal numbers in f16
LARGEST_INTEGER = 2**31 - 2  # that is no sign of saturation
FLOOR = "floor"  # an input that always has f16's least number
_AT_ONCE = 1 << 22  # elements. QNN 2.51 runs out of memory if it reduces far more to one number.
# The nodes that are right for an infinity, since they only copy or choose.
_COPYING = frozenset({"Concat", "Gather", "Identity", "Reshape", "Slice", "Tile", "Transpose", "Where"})


class UnsupportedError(Exception):
    """The NPU cannot run this use of an op. The message says why."""


class Tensor(Struct, frozen=True, eq=False):
    """A constant, or the result of a node."""

    dtype: str  # as the program declares it
    shape: Shape
    name: str = ""
    stored: Shape = ()  # the shape of the node's result. A view is made only when a node needs it.
    value: Array | None = None  # a constant's, in `dtype`
    masks: frozenset[float] = frozenset()  # the constants that it may hold as infinities, such as -inf or -1e9
    exact: bool = False  # it is declared as f32, but f16 has all its values

    @property
    def infinite(self) -> bool:
        return bool(self.masks)

    @property
    def absorbs(self) -> bool:
        """Whether its infinities stand for one number, which is finite but so low that adding to it changes nothing."""
        return len(self.masks) == 1 and -math.inf < min(self.masks) <= -1e9

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, *shape: int) -> "Tensor":
        assert math.prod(shape) == self.size, (self.shape, shape)
        return structs.replace(self, shape=shape, value=None if self.value is None else self.value.reshape(shape))

    def declared(self, dtype: str) -> "Tensor":
        """The same elements under another type that the NPU holds alike."""
        return structs.replace(self, dtype=dtype)

    def taken_as_finite(self) -> "Tensor":
        """The same elements, for a node that is known to be right for their infinities."""
        return structs.replace(self, masks=frozenset())


class Node(Struct, frozen=True):
    """One node of ONNX."""

    op: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]
    source: str  # words for the op that it is a part of


class Guard(Struct, frozen=True):
    """The range that one number must be in for a call's results to be right."""

    low: float
    high: float
    message: str

    def holds(self, number: float) -> bool:
        return self.low <= number <= self.high


def held_as(dtype: str) -> np.dtype[Any]:
    """The type in which the NPU holds a tensor."""
    return NUMPY["f16" if dtype in FLOATS else "bool" if dtype == "bool" else "i32"]


def constant(value: Any, dtype: str) -> Tensor:
    array = np.asarray(value).astype(NUMPY[dtype], copy=False)
    masks = array[~np.isfinite(array.astype(np.float16, copy=False))] if dtype in FLOATS else np.zeros(0)
    return Tensor(dtype, array.shape, value=array, masks=frozenset(np.unique(masks).tolist()))


class Graph:
    """The nodes, constants and guards of one function."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}
        self.types: dict[str, tuple[np.dtype[Any], Shape]] = {}  # of the inputs and the nodes' results
        self.guards: list[tuple[Tensor, Guard]] = []
        self.source = ""  # words for the op that is being translated

    def input(self, name: str, dtype: str, shape: Shape) -> Tensor:
        stored = shape if 0 < len(shape) <= MAX_RANK else (math.prod(shape[:-1]), math.prod(shape[-1:]))
        self.types[name] = held_as(dtype), stored
        return Tensor(dtype, shape, name, stored)

    def node(self, op: str, inputs: Sequence[Tensor | Array], dtype: str, shape: Shape, **attributes: Any) -> Tensor:
        """Add a node. An array among the `inputs` is a setting, such as a list of axes."""
        if op not in _COPYING:
            inputs = [self.finite(each) if isinstance(each, Tensor) else each for each in inputs]
        names = [self._name(each) if isinstance(each, Tensor) else self._stored(each) for each in inputs]
        masks = frozenset(number for each in inputs if isinstance(each, Tensor) for number in each.masks)
        return Tensor(dtype, shape, self._add(op, names, dtype, shape, attributes), shape or (1,), masks=masks)

    def pointwise(self, op: str, *operands: Tensor, dtype: str | None = None, **attributes: Any) -> Tensor:
        """Add a node whose operands broadcast. Its type is by default that of the last one."""
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        shapes = [(1,) * (len(shape) - each.rank) + each.shape for each in operands]
        if len(shape) > 4:
            shapes = _merged(shapes)
        views = [each.view(*its) for each, its in zip(operands, shapes, strict=True)]
        # QNN 2.51 would move two reshapes past a product, even if they differ.
        if op == "Mul" and len({each.shape for each in views if each.value is None and each.stored != each.shape}) > 1:
            views[0] = self.barrier(views[0])
        result = self.node(op, views, dtype or operands[-1].dtype, np.broadcast_shapes(*shapes), **attributes)
        return result.view(*shape)

    def barrier(self, x: Tensor) -> Tensor:
        """A node that changes no number, and across which Qualcomm's compiler fuses nothing."""
        return self.pointwise("Max", constant(-LARGEST, "f16") if x.is_float else constant(-(2**31), "i32"), x)

    def variable(self, x: Tensor) -> Tensor:
        """A constant of floats, as the result of a call. The compiler fails on some layers of constants alone."""
        return self.pointwise("Max", self.input(FLOOR, "f16", (1,)), x)

    def require(self, x: Tensor, low: float, high: float, problem: str) -> Tensor:
        """Guard every element of `x`, and return it. `problem` says what a failure means."""
        if x.value is not None:
            if not ((low <= x.value) & (x.value <= high)).all():
                raise UnsupportedError(problem)
            return x.taken_as_finite()
        whole = x.taken_as_finite().view(*x.stored)
        if whole.rank == MAX_RANK:  # which is too many for a reduction
            whole = whole.view(math.prod(x.stored[:2]), *x.stored[2:])
        if x.is_float and low == -high:
            extremes = [("ReduceMax", self.pointwise("Abs", whole))]
        else:
            extremes = [(op, whole) for op, limit in (("ReduceMin", low), ("ReduceMax", high)) if math.isfinite(limit)]
        for op, watched in extremes:
            if watched.size > _AT_ONCE and watched.rank > 1:
                watched = self.node(op, [watched, np.array([-1])], x.dtype, (*watched.shape[:-1], 1))
            number = self.node(op, [watched], x.dtype, (1,) * watched.rank)
            self.guards.append((number.view(1), Guard(low, high, f"{self.source}: {problem}")))
        return x.taken_as_finite()

    def in_range(self, x: Tensor) -> Tensor:
        """Guard the result of a node that may overflow."""
        if x.is_float:
            return self.require(x, -LARGEST, LARGEST, "its result is too large for f16")
        limits = np.iinfo(NUMPY[x.dtype])
        low, high = max(limits.min, -LARGEST_INTEGER), min(limits.max, LARGEST_INTEGER)
        return self.require(x, low, high, f"its result is outside {low}..{high}")

    def finite(self, x: Tensor) -> Tensor:
        return self.require(x, -LARGEST, LARGEST, "an operand is not finite in f16") if x.infinite else x

    def _name(self, x: Tensor) -> str:
        shape = x.shape or (1,)
        if not x.size:
            raise UnsupportedError("the NPU has no empty tensors")
        if len(shape) > MAX_RANK:
            raise UnsupportedError(f"it needs more than the NPU's {MAX_RANK} axes")
        if x.value is None:
            if x.stored == shape:
                return x.name
            return self._add("Reshape", [x.name, self._stored(np.array(shape))], x.dtype, shape, {})
        if x.dtype == "i64":
            self.require(x, -(2**31), 2**31 - 1, "a constant does not fit the NPU's 32-bit integers")
        value = x.value.astype(held_as(x.dtype), copy=False)
        if x.infinite:  # the guards see this wherever a NaN would have shown
            value = np.where(np.isnan(value), np.float16(np.inf), value)
        return self._stored(value.reshape(shape))

    def _stored(self, array: Array) -> str:
        self.constants[name := f"c{len(self.constants)}"] = array
        return name

    def _add(self, op: str, inputs: list[str], dtype: str, shape: Shape, attributes: dict[str, Any]) -> str:
        self.nodes.append(Node(op, inputs, name := f"v{len(self.nodes)}", attributes, self.source))
        self.types[name] = held_as(dtype), shape or (1,)
        return name


def _merged(shapes: Sequence[Shape]) -> list[Shape]:
    """Shapes that broadcast as these do, in which neighbouring axes that broadcast alike are one."""
    axes: list[Shape] = []
    for sizes in zip(*shapes, strict=True):
        if axes and [size == 1 for size in sizes] == [size == 1 for size in axes[-1]]:
            axes[-1] = tuple(a * b for a, b in zip(axes[-1], sizes, strict=True))
        elif max(sizes) > 1:
            axes.append(sizes)
    return [tuple(sizes[position] for sizes in axes) for position in range(len(shapes))]
