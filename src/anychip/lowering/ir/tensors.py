"""Common torch ops with their result types worked out, for passes to build with."""

from collections.abc import Sequence
from typing import Any

from anychip.core.shapes import Dim, TensorType, broadcast, product, quotient
from anychip.lowering.ir.graph import Value
from anychip.lowering.ir.rewriter import Builder, UnknownSize

SCALAR_TYPES = {"u8": 0, "i8": 1, "i16": 2, "i32": 3, "i64": 4, "f16": 5, "f32": 6, "f64": 7, "bool": 11, "bf16": 15}


def cast(b: Builder, x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    return b.aten("to.dtype", x, SCALAR_TYPES[dtype], False, False, None, result=x.type.of(dtype))


def view(b: Builder, x: Value, *shape: Dim) -> Value:
    return x if x.shape == shape else b.aten("view", x, shape, result=x.type.shaped(*shape))


def unsqueeze(b: Builder, x: Value, axis: int) -> Value:
    return b.aten("unsqueeze", x, axis, result=x.type.shaped(*x.shape[:axis], 1, *x.shape[axis:]))


def with_rank(b: Builder, x: Value, rank: int) -> Value:
    while x.rank < rank:
        x = unsqueeze(b, x, 0)
    return x


def expand(b: Builder, x: Value, *shape: Dim) -> Value:
    x = with_rank(b, x, len(shape))
    if x.shape == shape:
        return x
    sizes = [-1 if old == new else new for old, new in zip(x.shape, shape, strict=True)]
    return b.aten("expand", x, sizes, False, result=x.type.shaped(*shape))


def permute(b: Builder, x: Value, *order: int) -> Value:
    if list(order) == sorted(order):
        return x
    return b.aten("permute", x, order, result=x.type.shaped(*(x.shape[axis] for axis in order)))


def transposed(b: Builder, x: Value) -> Value:
    return permute(b, x, *range(x.rank - 2), x.rank - 1, x.rank - 2)


def channels_last(b: Builder, x: Value) -> Value:
    return permute(b, x, 0, *range(2, x.rank), 1)


def channels_first(b: Builder, x: Value) -> Value:
    return permute(b, x, 0, x.rank - 1, *range(1, x.rank - 1))


def pad(b: Builder, x: Value, margins: Sequence[tuple[int, int]], fill: float) -> Value:
    """Pad with a constant. `margins` are before and after each of the last axes."""
    shape = list(x.shape)
    for axis, margin in enumerate(margins, -len(margins)):
        if any(margin):
            shape[axis] = size + sum(margin) if isinstance(size := shape[axis], int) else b.module.fresh_size()
    flat = [size for margin in reversed(margins) for size in margin]
    return b.aten("constant_pad_nd", x, flat, fill, result=x.type.shaped(*shape))


def narrow(b: Builder, x: Value, axis: int, start: int, length: int) -> Value:
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return b.aten("slice.Tensor", x, axis, start, start + length, 1, result=x.type.shaped(*shape))


def full(b: Builder, kind: TensorType, value: bool | int | float) -> Value:
    return b.aten("full", kind.shape, value, SCALAR_TYPES[kind.dtype], None, None, None, result=kind)


def arange(b: Builder, length: Dim) -> Value:
    return b.aten("arange", length, SCALAR_TYPES["i64"], None, None, None, result=TensorType((length,), "i64"))


def elementwise(b: Builder, name: str, *args: Any, dtype: str | None = None) -> Value:
    """An aten op that broadcasts. The result has the first tensor's dtype unless `dtype` is given."""
    tensors = [arg for arg in args if isinstance(arg, Value) and arg.is_tensor]
    shape = broadcast(*(tensor.shape for tensor in tensors))
    return b.aten(name, *args, result=TensorType(shape, dtype or tensors[0].dtype))


def add(b: Builder, x: Value, y: Value) -> Value:
    return elementwise(b, "add.Tensor", x, y, 1)


def activate(b: Builder, activation: str | None, x: Value) -> Value:
    """Apply an activation. `activation` is named as in a fused layer."""
    if activation in ("gelu", "gelu_tanh"):
        return elementwise(b, "gelu", x, "none" if activation == "gelu" else "tanh")
    if activation == "relu6":
        return elementwise(b, "hardtanh", x, 0.0, 6.0)
    if activation == "quick_gelu":
        return b.anychip("quick_gelu", x, result=x.type)
    return elementwise(b, activation, x) if activation else x


def where(b: Builder, condition: Value, x: Value | float, y: Value | float, dtype: str) -> Value:
    sides = [side if isinstance(side, Value) else full(b, TensorType((), dtype), side) for side in (x, y)]
    return elementwise(b, "where.self", condition, *sides, dtype=dtype)


def batched_matmul(b: Builder, x: Value, y: Value) -> Value:
    """`x @ y`. Both have at least two axes; the leading ones broadcast."""
    if y.rank == 2:
        rows = view(b, x, product(x.shape[:-1]), x.shape[-1])
        result = b.aten("mm", rows, y, result=x.type.shaped(rows.shape[0], y.shape[1]))
        return view(b, result, *x.shape[:-1], y.shape[1])
    batch = broadcast(x.shape[:-2], y.shape[:-2])
    flat: Sequence[Value] = [
        view(b, expand(b, m, *batch, *m.shape[-2:]), product(batch), *m.shape[-2:]) for m in (x, y)
    ]
    result = b.aten("bmm", *flat, result=x.type.shaped(product(batch), x.shape[-2], y.shape[-1]))
    return view(b, result, *batch, x.shape[-2], y.shape[-1])


def repeat_heads(b: Builder, x: Value, heads: Dim) -> Value:
    """Expand [batch, fewer heads, length, size] to `heads` heads, each repeated for its group."""
    batch, own, *tail = x.shape
    if own == heads:
        return x
    group = quotient(heads, own)
    if group is None:
        raise UnknownSize(f"{heads} / {own}")
    return view(b, expand(b, unsqueeze(b, x, 2), batch, own, group, *tail), batch, heads, *tail)
