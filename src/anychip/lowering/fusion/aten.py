"""The meaning of each ATen op that the frontend leaves, in nodes.

A rule gets the result's type and the op's arguments: a node for a tensor, and an `Index` for a dynamic integer.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anychip.core.dtypes import FLOATS, NUMPY
from anychip.core.shapes import TensorType, product
from anychip.core.tolerances import SIXTEEN_BITS
from anychip.kernels.loops.indices import ZERO, Index
from anychip.kernels.loops.nest import COMPARISONS, Combiner
from anychip.lowering.fusion.algebra import Algebra, NotFusable, with_size
from anychip.lowering.fusion.nodes import Node, Slide

Rule = Callable[..., Node]
RULES: dict[str, Rule] = {}
_SIGNED = ("i8", "i16", "i32", "i64")


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update({f"aten.{name}": rule for name in names})
        return rule

    return register


def _require(condition: object) -> None:
    if not condition:
        raise NotFusable


def _operand(a: Algebra, x: Any, dtype: str) -> Any:
    """An operand of arithmetic in `dtype`. A float keeps its own precision."""
    if isinstance(x, Node):
        _require(dtype in FLOATS or x.dtype not in FLOATS)
        return x if x.dtype in FLOATS else a.cast(x, dtype)
    if dtype in _SIGNED and not isinstance(x, Index):
        _require(not isinstance(x, float) and np.iinfo(NUMPY[dtype]).min <= x <= np.iinfo(NUMPY[dtype]).max)
    return x


def _arithmetic(op: str, kinds: Sequence[str], a: Algebra, kind: TensorType, *operands: Any) -> Node:
    _require(kind.dtype in kinds)
    return a.apply(op, *(_operand(a, x, kind.dtype) for x in operands), dtype=kind.dtype)


def _add(op: str, a: Algebra, kind: TensorType, x: Node, y: Any, alpha: Any) -> Node:
    if alpha != 1:
        wide = kind.of("f32" if kind.dtype in SIXTEEN_BITS else kind.dtype)
        y = _arithmetic("mul", _NUMBERS, a, wide, y if isinstance(y, Node) else a.number(y, wide.dtype), alpha)
    return _arithmetic(op, _NUMBERS, a, kind, x, y)


def _compare(op: str, a: Algebra, kind: TensorType, x: Node, y: Any) -> Node:
    _require(x.dtype in _NUMBERS and (not isinstance(y, Node) or y.dtype == x.dtype))
    return a.apply(op, x, _operand(a, y, x.dtype))


_REALS = ("f32", *SIXTEEN_BITS)
_NUMBERS, _BITS = (*_REALS, *_SIGNED), (*_SIGNED, "bool")
for _form in ("Tensor", "Scalar"):
    RULES |= {f"aten.{op}.{_form}": partial(_add, op) for op in ("add", "sub")}
    RULES |= {f"aten.{op}.{_form}": partial(_compare, op) for op in COMPARISONS}
for _names, _kinds in (
    ("mul.Tensor mul.Scalar abs", _NUMBERS),
    ("div.Tensor div.Scalar neg floor ceil sqrt rsqrt exp log log2 tanh erf sigmoid silu relu", _REALS),
):
    RULES |= {f"aten.{name}": partial(_arithmetic, name.partition(".")[0], _kinds) for name in _names.split()}
for _op in ("and", "or", "xor"):
    RULES[f"aten.bitwise_{_op}.Tensor"] = partial(_arithmetic, _op, _BITS)
    RULES[f"aten.logical_{_op}"] = partial(_arithmetic, _op, ("bool",))
for _op, _name in (("left", "__lshift__"), ("right", "__rshift__")):  # the frontend keeps their counts in range
    RULES[f"aten.bitwise_{_op}_shift.Tensor"] = RULES[f"aten.{_name}.Scalar"] = partial(_arithmetic, _op, _SIGNED)
RULES["aten.round"] = partial(_arithmetic, "nearest", _REALS)


@_rule("logical_not", "bitwise_not")
def _invert(a: Algebra, kind: TensorType, x: Node) -> Node:
    return _arithmetic("xor", _BITS, a, kind, x, True if kind.dtype == "bool" else -1)


@_rule("reciprocal")
def _reciprocal(a: Algebra, kind: TensorType, x: Node) -> Node:
    return _arithmetic("div", _REALS, a, kind, 1.0, x)


@_rule("gelu")
def _gelu(a: Algebra, kind: TensorType, x: Node, approximation: str) -> Node:
    _require(approximation == "none")
    return _arithmetic("gelu", _REALS, a, kind, x)


@_rule("pow.Tensor_Scalar")
def _square(a: Algebra, kind: TensorType, x: Node, exponent: Any) -> Node:
    _require(exponent == 2)
    return _arithmetic("mul", _NUMBERS, a, kind, x, x)


@_rule("div.Tensor_mode")
def _quotient(a: Algebra, kind: TensorType, x: Node, y: Any, mode: str) -> Node:
    """A processor traps on a divisor of zero, which a lane past the end may hold, and on overflow."""
    _require(mode == "trunc" and kind.dtype in _SIGNED and isinstance(y, Node) and x.dtype == y.dtype == kind.dtype)
    negates = a.apply("eq", y, -1)
    safe = a.apply("where", a.apply("or", negates, a.apply("eq", y, 0)), 1, y)
    return a.apply("where", negates, a.apply("sub", 0, x), a.apply("quotient", x, safe))


@_rule("where.self")
def _where(a: Algebra, kind: TensorType, condition: Node, x: Node, y: Node) -> Node:
    _require(condition.dtype == "bool" and x.dtype == y.dtype == kind.dtype)
    return a.apply("where", condition, x, y)


@_rule("_to_copy", "to.dtype", "clone", "alias")
def _cast(a: Algebra, kind: TensorType, x: Node, *_: Any) -> Node:
    return a.cast(x, kind.dtype)


@_rule("view.dtype")
def _bitcast(a: Algebra, kind: TensorType, x: Node, _: Any) -> Node:
    _require({x.dtype, kind.dtype} == {"f32", "i32"})
    return a.bitcast(x, kind.dtype)


@_rule("full")
def _full(a: Algebra, kind: TensorType, _: Any, value: Any, *__: Any) -> Node:
    _require(isinstance(value, Index) or kind.dtype in FLOATS or not isinstance(value, float))
    return a.number(value, kind.dtype, kind.shape)


@_rule("arange")
def _count(a: Algebra, kind: TensorType, *_: Any) -> Node:
    return a.cast(a.iota(kind.shape, 0), kind.dtype)


@_rule("arange.start_step")
def _arange(a: Algebra, kind: TensorType, start: Any, _: Any, step: Any, *__: Any) -> Node:
    _require(kind.dtype == "i64" and isinstance(start, int | Index) and isinstance(step, int | Index))
    steps = a.iota(kind.shape, 0) if step == 1 else a.apply("mul", a.iota(kind.shape, 0), step)
    return steps if start == 0 else a.apply("add", steps, start)


@_rule("view", "unsqueeze", "squeeze.dim", "squeeze.dims")
def _reshape(a: Algebra, kind: TensorType, x: Node, *_: Any) -> Node:
    return a.reshape(x, kind.shape)


@_rule("tensor_static_info_cast", "expand")
def _expand(a: Algebra, kind: TensorType, x: Node, *_: Any) -> Node:
    return a.expand(x, kind.shape)


@_rule("permute")
def _permute(a: Algebra, kind: TensorType, x: Node, order: list[int]) -> Node:
    order = [axis % len(order) for axis in order]
    return a.reindex(x, kind.shape, [Slide(order.index(axis)) for axis in range(len(order))])


def _place(x: Node, axis: int, start: Any) -> Index:
    """Where a slice starts, if it needs no clamping. Past the end, a slice is empty and reads nothing."""
    _require(isinstance(start, int | Index | None))
    place = Index.of(start or 0)
    if not place.never_negative:
        _require((place * -1 - 1).never_negative)
        _require((place := place + x.shape[axis]).never_negative)
    return place


@_rule("slice.Tensor")
def _slice(a: Algebra, kind: TensorType, x: Node, axis: int, start: Any, end: Any, step: Any) -> Node:
    _require(isinstance(step, int))
    axis %= len(x.shape)
    if isinstance(start, int) and start < 0 and step == 1 and isinstance(end, int | None) and (end or 2**62) >= 2**62:
        _require(end != 0)
        place = Index.of(x.shape[axis]) - kind.shape[axis]  # it runs to the end, however it was clamped
    else:
        place = _place(x, axis, start)
    return a.along(x, kind.shape, {axis: Slide(axis, place, step)})


@_rule("select.int")
def _select(a: Algebra, kind: TensorType, x: Node, axis: int, index: Any) -> Node:
    axis %= len(x.shape)
    place = Index.of(x.shape[axis]) + index if isinstance(index, int) and index < 0 else _place(x, axis, index)
    slides = [Slide(None, place) if n == axis else Slide(n - (n > axis)) for n in range(len(x.shape))]
    return a.reindex(x, kind.shape, slides)


@_rule("cat")
def _cat(a: Algebra, kind: TensorType, parts: list[Node], axis: int) -> Node:
    axis %= len(kind.shape)
    _require(all(part.dtype == kind.dtype and len(part.shape) == len(kind.shape) for part in parts))
    bounds = list(itertools.accumulate((Index.of(part.shape[axis]) for part in parts), initial=ZERO))
    return a.join(kind.shape, axis, parts, bounds[1:], bounds[:-1])


@_rule("constant_pad_nd")
def _pad(a: Algebra, kind: TensorType, x: Node, margins: list[Any], value: Any) -> Node:
    _require(all(isinstance(margin, int) and margin >= 0 for margin in margins))
    for axis, before, after in zip(reversed(range(len(x.shape))), margins[::2], margins[1::2], strict=False):
        shape, end = with_size(x.shape, axis, kind.shape[axis]), Index.of(x.shape[axis]) + before
        fill = _full(a, kind.shaped(*shape), None, value)
        parts = [(fill, Index.of(before), ZERO)] * (before > 0) + [(x, end, Index.of(before))]
        x = a.join(shape, axis, *zip(*parts, *[(fill, end + after, ZERO)] * (after > 0), strict=True))
    return x


@_rule("slice_scatter")
def _overwrite(a: Algebra, kind: TensorType, x: Node, part: Node, axis: int, start: Any, _: Any, step: Any) -> Node:
    axis %= len(x.shape)
    _require(step == 1 and part.dtype == x.dtype)
    start = _place(x, axis, start)
    ends = [start, start + part.shape[axis], Index.of(x.shape[axis])]
    return a.join(kind.shape, axis, [x, part, x], ends, [ZERO, start, ZERO])


def _gathered(a: Algebra, kind: TensorType, x: Node, indices: dict[int, Node], first: int) -> Node:
    """The axes of the indices, which broadcast together, begin at the result's axis `first`."""
    _require(all(index.dtype in ("i32", "i64") for index in indices.values()))
    rank = max(len(index.shape) for index in indices.values())
    others = iter([*range(first), *range(first + rank, len(kind.shape))])
    axes = [1 + list(indices).index(axis) if axis in indices else Slide(next(others)) for axis in range(len(x.shape))]
    ones = (1,) * (len(kind.shape) - first - rank)
    return a.reindex(x, kind.shape, axes, *(a.reshape(a.cast(n, "i64"), n.shape + ones) for n in indices.values()))


@_rule("index.Tensor")
def _index(a: Algebra, kind: TensorType, x: Node, indices: list[Node | None]) -> Node:
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    _require(used and all(index.dtype == "i64" for index in used.values()))
    wrapped = {axis: a.apply("wrap", index, Index.of(x.shape[axis])) for axis, index in used.items()}
    return _gathered(a, kind, x, wrapped, min(used) if max(used) - min(used) < len(used) else 0)


@_rule("index_select")
def _index_select(a: Algebra, kind: TensorType, x: Node, axis: int, index: Node) -> Node:
    _require(x.shape and len(index.shape) == 1)
    return _gathered(a, kind, x, {axis % len(x.shape): index}, axis % len(x.shape))


@_rule("embedding")
def _embedding(a: Algebra, kind: TensorType, table: Node, index: Node, *_: Any) -> Node:
    return _gathered(a, kind, table, {0: index}, 0)


@_rule("gather")
def _gather(a: Algebra, kind: TensorType, x: Node, axis: int, index: Node, _: Any) -> Node:
    _require(x.shape and len(index.shape) == len(x.shape) and index.dtype in ("i32", "i64"))
    axes: list[Slide | int] = [1 if n == axis % len(x.shape) else Slide(n) for n in range(len(x.shape))]
    return a.reindex(x, kind.shape, axes, a.cast(index, "i64"))


def _axes(x: Node, axes: Any) -> list[int]:
    axes = [axes] if isinstance(axes, int) else axes
    return sorted({axis % len(x.shape) for axis in axes} if axes and x.shape else range(len(x.shape)))


def _reduce(combiner: Combiner, a: Algebra, kind: TensorType, x: Node, axes: Any, *_: Any) -> Node:
    _require(kind.dtype in _NUMBERS and (x.dtype == kind.dtype or combiner in ("sum", "product")))
    wide = a.cast(a.cast(x, kind.dtype), "f32" if kind.dtype in SIXTEEN_BITS else kind.dtype)
    return a.reshape(a.cast(a.reduce(combiner, wide, _axes(x, axes)), kind.dtype), kind.shape)


_COMBINERS: dict[str, Combiner] = {"sum.dim_IntList": "sum", "prod.dim_int": "product", "amax": "max", "amin": "min"}
RULES |= {f"aten.{name}": partial(_reduce, combiner) for name, combiner in _COMBINERS.items()}


@_rule("mean.dim")
def _mean(a: Algebra, kind: TensorType, x: Node, axes: Any, *_: Any) -> Node:
    _require(x.dtype == kind.dtype and x.dtype in _REALS)
    total, count = a.reduce("sum", a.cast(x, "f32"), _axes(x, axes)), product(x.shape[n] for n in _axes(x, axes))
    return a.reshape(a.cast(a.apply("div", total, Index.of(count)), kind.dtype), kind.shape)


@_rule("_softmax")
def _softmax(a: Algebra, kind: TensorType, x: Node, axis: int, _: Any) -> Node:
    _require(x.dtype in _REALS)
    x, axes = a.cast(x, "f32"), _axes(x, axis)
    weights = a.apply("exp", a.apply("sub", x, a.reduce("max", x, axes)))
    return a.cast(a.apply("mul", weights, a.apply("div", 1.0, a.reduce("sum", weights, axes))), kind.dtype)
