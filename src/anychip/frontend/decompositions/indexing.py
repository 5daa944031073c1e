"""Gathers, and every scatter as a write of whole rows into a matrix, the one form that torch-mlir always gets right."""

import math
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import (
    NARROW,
    along,
    as_tensor,
    counting_type,
    extreme,
    is_empty,
    is_static,
    positions,
    take,
    wide,
)
from anychip.frontend.decompositions.registry import at_export, aten, family, rule
from anychip.frontend.decompositions.selections import Indices


@rule(aten._unsafe_index.Tensor)
def unchecked_index(x: Tensor, indices: Indices) -> Any:
    return aten.index.Tensor(x, indices)


@rule(aten.index.Tensor)
def index(x: Tensor, indices: Indices) -> Any:
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    if len(used) > 1 and not all(is_static(*index.shape) for index in used.values()):
        return _through_one_index(x, used)
    if all(index is None or (index.dtype == torch.int64 and index.ndim) for index in indices):
        return NotImplemented
    scalars = all(index is None or not index.ndim for index in indices)
    result = aten.index.Tensor(x, [None if index is None else torch.atleast_1d(index.long()) for index in indices])
    kept = [size for axis, size in enumerate(x.shape) if axis >= len(indices) or indices[axis] is None]
    return result.reshape(kept) if scalars else result


def _through_one_index(x: Tensor, used: dict[int, Tensor]) -> Tensor:
    """Gather by one flat index.

    torch-mlir 20261001 cannot tell that two indices with a dynamic size have the same one.
    """
    places: Any = 0
    for axis, index in used.items():
        places = places * x.shape[axis] + torch.where(index < 0, index + x.shape[axis], index).long()
    adjacent = max(used) - min(used) + 1 == len(used)
    first = min(used) if adjacent else 0  # where PyTorch puts the indices' axes
    x = x.movedim(list(used), list(range(first, first + len(used))))
    return take(x.flatten(first, first + len(used) - 1), first, places)


@rule(aten.index_select.default)
def index_select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return take(x, axis, index.reshape(-1)) if x.ndim else x


@rule(aten.gather.default)
def gather(x: Tensor, axis: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if x.ndim and is_static(count := index.numel()) and count == 1:  # IREE 3.14 can fuse its checks without end
        line = x[tuple(slice(None) if each == axis % x.ndim else 0 for each in range(x.ndim))]
        return line.index_select(0, index.reshape(1)).reshape(index.shape)
    if x.ndim and index.ndim and not sparse_grad:
        return NotImplemented
    return torch.atleast_1d(x).gather(axis, torch.atleast_1d(index)).reshape(index.shape)


@rule(aten.embedding.default)
def embedding(weight: Tensor, indices: Tensor, *options: Any) -> Any:
    return NotImplemented if indices.ndim else aten.embedding(weight, indices.unsqueeze(0)).squeeze(0)


@rule(aten.index_put.default)
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    if any(index is not None and is_empty(index) for index in indices):
        return x
    split = max(axis for axis, index in enumerate(indices) if index is not None) + 1
    count, width = math.prod(x.shape[:split]), math.prod(x.shape[split:])
    if (first := indices[0]) is not None and split == 1:  # a list of all rows would take eight bytes for each
        rows = torch.where(first < 0, first.long() + count, first.long())
    else:
        rows = aten.index.Tensor(torch.arange(count).reshape(x.shape[:split]), indices[:split])
    shape = [*rows.shape, *x.shape[split:]]
    values = values.to(x.dtype).reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    operands = [x.reshape(count, width), values.reshape(rows.numel(), width)]
    matrix, values = (wide(operand) if accumulate or x.dtype == torch.bool else operand for operand in operands)
    if is_static(values.numel()) and values.numel() == 1:  # IREE 3.14 fails to compile a scatter of one element
        result = torch.where(
            torch.arange(count)[:, None] == rows.reshape(()), matrix + values if accumulate else values, matrix
        )
    else:
        result = aten.index_put(matrix, [rows.reshape(-1)], values, accumulate)
    return result.to(x.dtype).reshape(x.shape)


def _flat(x: Tensor, axis: int, index: Tensor, source: Any) -> tuple[Tensor, Tensor]:
    """The places in `x.flatten()` that a scatter writes, and their values."""
    x, index, source = torch.atleast_1d(x), torch.atleast_1d(index.long()), as_tensor(source, x.dtype)
    places = torch.zeros_like(index)
    for other, size in enumerate(x.shape):
        places = places * size + (index if other == axis % x.ndim else positions(index, other))
        source = source.narrow(other, 0, index.shape[other]) if source.ndim else source
    return places.reshape(-1), source.expand(index.shape).reshape(-1)


@family(aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
def scatter(op: Any, x: Tensor, axis: int, index: Tensor, source: Any) -> Tensor:
    if is_empty(index):
        return x
    places, values = _flat(x, axis, index, source)
    return x.reshape(-1).index_put([places], values, op is aten.scatter_add.default).reshape(x.shape)


@at_export(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with(x: Tensor, axis: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else torch.full(index.shape, source, dtype=x.dtype)
    return x.scatter_reduce(axis, index, source, "sum" if reduce == "add" else "prod")


@at_export(aten.index_reduce.default)
def index_reduce(x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, **options: Any) -> Tensor:
    index = along(index.reshape(-1), axis, source.ndim).expand(source.shape) if source.ndim else index.reshape(())
    return x.scatter_reduce(axis, index.long(), source, reduce, **options)


@at_export(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


@rule(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if is_empty(index):
        return x
    places, values = _flat(x, axis, index, source)
    start, values = wide(x.reshape(-1)), wide(values)
    if not include_self:  # a `where` could fold into a constant, whose buffer IREE 3.14 would share between writes
        neutral = {"prod": 1, "amax": extreme(start.dtype, -1), "amin": extreme(start.dtype, 1)}.get(reduce, 0)
        start = start.index_put([places], as_tensor(neutral, start.dtype))
    if reduce in ("sum", "mean"):
        result = start.index_put([places], values, True)
    else:
        result = start.scatter_reduce(0, places, values, reduce)
    if reduce == "mean":
        kind = counting_type(places.numel() + 1)
        counts = torch.zeros_like(start, dtype=kind).index_put([places], as_tensor(1, kind), True)
        result = result if x.dtype in NARROW else result.to(x.dtype)
        mode = None if x.is_floating_point() else "floor"
        result = torch.div(result, (counts + int(include_self)).clamp(min=1), rounding_mode=mode)
    return result.reshape(x.shape)
