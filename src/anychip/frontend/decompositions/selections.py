"""Ops whose results' shapes depend on values. Export writes each with `nonzero`, or with a size from `item`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from anychip.frontend.decompositions.axes import is_empty, is_static, take
from anychip.frontend.decompositions.registry import Unsupported, at_export, aten, core_decompositions

Indices = Sequence[Tensor | None]


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _places(indices: Indices) -> list[Tensor | None]:
    """The indices, with a list of places for each axis of each mask."""
    return [each for index in indices for each in (index.nonzero().unbind(1) if is_mask(index) else [index])]  # type: ignore[union-attr]


@at_export(aten.index.Tensor)
def select(x: Tensor, indices: Indices) -> Any:
    return aten.index.Tensor(x, _places(indices)) if any(map(is_mask, indices)) else NotImplemented


@at_export(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return take(x.reshape(-1), 0, mask.reshape(-1).nonzero()[:, 0])


@at_export(aten.index_put.default)
def put_where(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    """`index_put` through masks. With one mask alone it is a `where`, which needs no list of places."""
    used = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if not any(map(is_mask, indices)):
        return NotImplemented
    if len(used) > 1:
        return aten.index_put.default(x, _places(indices), values, accumulate)
    axis, mask = used[0][0], used[0][1].bool()
    rank = x.ndim - mask.ndim + 1
    values = values.to(x.dtype)[(None,) * (rank - values.ndim)]
    values = values.reshape(values.shape[-rank:])
    if is_static(count := values.shape[axis]) and count == 1:
        values = values.reshape(*values.shape[:axis], *[1] * mask.ndim, *values.shape[axis + 1 :])
    else:
        fits = (mask.sum() == count) | (torch.scalar_tensor(count, dtype=torch.int64) == 1)
        torch._assert_async(fits, "A mask selects another number of elements than it is given values for")
        if is_empty(values):
            return x.clone()
        values = take(_never_empty(values, axis), axis, _running_places(mask).clamp(max=torch.sym_max(count - 1, 0)))
    mask = mask.reshape([*mask.shape, *[1] * (rank - axis - 1)])
    return torch.where(mask, x + values if accumulate else values, x)


@at_export(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    torch._assert_async(mask.sum() <= source.numel(), "masked_scatter has fewer values than its mask selects")
    if is_empty(source):
        return x.clone()
    return torch.where(mask, take(_never_empty(source.reshape(-1), 0), 0, _running_places(mask)), x)


def _never_empty(x: Tensor, axis: int) -> Tensor:
    """`x`, with one more element along an axis that may have none."""
    if not free_unbacked_symbols(x.shape[axis]):
        return x
    return torch.cat([x, x.new_zeros([1 if n == axis else size for n, size in enumerate(x.shape)])], axis)


def _running_places(mask: Tensor) -> Tensor:
    return (mask.reshape(-1).cumsum(0).reshape(mask.shape) - 1) * mask


def _squeeze(op: Any, x: Tensor, axes: Any = None) -> Any:
    """Export keeps an axis whose size depends on values, which is right only if that is not 1."""
    for axis in range(x.ndim) if axes is None or not x.ndim else [axes] if isinstance(axes, int) else axes:
        if free_unbacked_symbols(size := x.shape[axis]) and not statically_known_true(size == 1):
            torch._check(size != 1)
    return core_decompositions()[op](x, *[axes] * (axes is not None)) if op in core_decompositions() else NotImplemented


for _op in (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims):
    at_export(_op)(partial(_squeeze, _op))


def _as_size(number: Tensor) -> Any:
    size = number.item()
    torch._check(size >= 0)
    return size


@at_export(aten.repeat_interleave.Tensor)
def repeated_places(counts: Tensor, *, output_size: int | None = None) -> Any:
    if output_size is not None:
        return NotImplemented
    return aten.repeat_interleave.Tensor(counts, output_size=_as_size(counts.sum()))


@at_export(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    size = _as_size(torch.cat([x.long() + 1, torch.full([1], minlength)]).amax())
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(size).scatter_add(0, x.long(), weights)


def _runs(rows: Tensor, order: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal rows, the run that each row is in, and each run's length.

    The rows are taken in `order`.
    """
    rows = rows if order is None else take(rows, 0, order)
    places = torch.arange(rows.shape[0])
    differs = rows != take(rows, 0, (places - 1).clamp(min=0))
    starts = (places == 0) | (differs.flatten(1).any(1) if rows.ndim > 1 else differs)
    firsts, run = starts.nonzero()[:, 0], starts.cumsum(0) - 1
    lengths = torch.zeros_like(firsts).scatter_add(0, run, torch.ones_like(run))
    return take(rows, 0, firsts), run if order is None else torch.zeros_like(run).scatter(0, order, run), lengths


def _unique(x: Tensor, axis: int | None, sorts: bool, inverse: bool, counts: bool) -> tuple[Tensor, Tensor, Tensor]:
    rows, order = x.reshape(-1) if axis is None else x.movedim(axis, 0), None
    if sorts:
        keys = rows.flatten(1) if rows.ndim > 1 else rows[:, None]
        if not is_static(keys.shape[1]):
            raise Unsupported("compares slices of a dynamic size.\nMake the other axes static.")
        for column in keys.unbind(1)[::-1]:
            step = (column if order is None else take(column, 0, order)).sort(stable=True).indices
            order = step if order is None else take(order, 0, step)
    values, run, lengths = _runs(rows, order)
    values, run = (values, run.reshape(x.shape)) if axis is None else (values.movedim(0, axis), run)
    nothing = torch.zeros(0, dtype=torch.int64)
    return values, run if inverse or axis is not None else nothing, lengths if counts or axis is not None else nothing


@at_export(aten._unique2.default)
def unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    return _unique(x, None, True, return_inverse, return_counts)


@at_export(aten.unique_dim.default)
def unique_slices(x: Tensor, axis: int, *options: bool, **named: bool) -> Any:
    return _unique(x, axis, True, True, True)


@at_export(aten.unique_consecutive.default)
def unique_runs(x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None) -> Any:
    return _unique(x, dim, False, return_inverse, return_counts)
