"""Ops that only move, repeat or fill elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from anychip.core.dtypes import NUMPY, short_name
from anychip.frontend.decompositions.axes import NARROW, along, as_tensor, is_empty, is_static, positions, take
from anychip.frontend.decompositions.registry import Unsupported, at_export, aten, family, rule


@rule(aten.squeeze.dims)
def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`squeeze` as a reshape. torch-mlir 20261001 has no `squeeze.dims`."""
    chosen = {axis % max(x.ndim, 1) for axis in axes}
    return x.reshape([n for axis, n in enumerate(x.shape) if not (axis in chosen and is_static(n) and n == 1)])


@rule(aten.split_with_sizes.default)
def split(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [aten.slice.Tensor(x, axis % x.ndim, start, end) for start, end in bounds]


@rule(aten.unbind.int)
def unbind(x: Tensor, axis: int = 0) -> list[Tensor]:
    return [x.select(axis, position) for position in range(x.shape[axis])]


@rule(aten.slice.Tensor)
def slice_(x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    """Normalise a slice. Bounds that are known are brought into range, so that a pass can take them as they are."""
    size = x.shape[axis]
    if not is_static(size, 0 if start is None else start, 0 if end is None else end, step):
        return NotImplemented
    first, last, _ = slice(start, end, step).indices(size)
    return NotImplemented if (first, last) == (start, end) else aten.slice.Tensor(x, axis, first, last, step)


@rule(aten.cat.default)
def cat(tensors: Sequence[Tensor], axis: int = 0) -> Any:
    dtype = tensors[0].dtype
    for x in tensors:
        dtype = torch.promote_types(dtype, x.dtype)
    if not any(is_empty(x) or x.dtype != dtype for x in tensors):
        return NotImplemented
    return torch.cat([x.to(dtype) for x in tensors if not is_empty(x)] or [tensors[0]], axis)


@at_export(aten.copy.default)
def conforming_copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """Export replaces a copy into a buffer by its source, and so would lose a cast or a broadcast."""
    sizes = zip(x.shape, source.shape, strict=False)
    if (x.dtype, x.ndim) == (source.dtype, source.ndim) and all(statically_known_true(a == b) for a, b in sizes):
        return NotImplemented
    fitted = source.to(x.dtype).reshape(source.shape[max(source.ndim - x.ndim, 0) :]).expand(x.shape)
    return aten.copy(x, fitted.clone())


@rule(aten.copy.default)
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return as_tensor(source, x.dtype).expand(x.shape)


@rule(aten.repeat.default)
def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    sizes = [*[1] * (len(counts) - x.ndim), *x.shape]
    x = x.reshape(sizes)
    for axis, count in enumerate(counts):
        if not (is_static(count) and count == 1):
            x = x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:]).flatten(axis, axis + 1)
    return x


@rule(aten.flip.default)
def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes if x.ndim else ():
        x = take(x, axis, x.shape[axis] - 1 - torch.arange(x.shape[axis]))
    return x


@rule(aten.unfold_backward.default)
def written_windows(windows: Tensor, shape: list[int], axis: int, size: int, step: int) -> Tensor:
    """`unfold_backward`, for windows that tile the axis.

    Export makes this of a write through `unfold`. It would zero what lies between windows, and add up overlaps.
    """
    axis %= len(shape)
    if size != step or windows.shape[axis] * size != shape[axis]:
        raise Unsupported(
            "is a write through windows of `unfold` that do not cover their axis exactly.\nWrite to slices instead."
        )
    return windows.movedim(-1, axis + 1).reshape(shape)


@rule(aten.unfold.default)
def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.unsqueeze(0)[:size]
    starts = torch.arange((x.shape[axis] - size) // step + 1) * step
    return take(x, axis, starts[:, None] + torch.arange(size)).movedim(axis % x.ndim + 1, -1)


@rule(aten.diagonal.default)
def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    x = x.movedim((first, second), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    steps = torch.arange(torch.sym_min(x.shape[-2] - row, x.shape[-1] - column))
    return take(x.flatten(-2), -1, (steps + row) * x.shape[-1] + steps + column)


@rule(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    if is_empty(source):
        return x
    x = x.movedim((first, second), (-2, -1))
    rows, columns = torch.arange(x.shape[-2])[:, None], torch.arange(x.shape[-1])
    on_it = columns - rows == offset
    values = take(source.to(x.dtype), -1, torch.minimum(rows, columns) * on_it)
    return torch.where(on_it, values, x).movedim((-2, -1), (first, second))


@rule(aten.slice_scatter.default)
def slice_scatter(x: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Any:
    if is_empty(source):
        return x
    if all(statically_known_true(part == whole) for part, whole in zip(source.shape, x.shape, strict=True)):
        return source.to(x.dtype)
    return NotImplemented if x.dtype == source.dtype else aten.slice_scatter(x, source.to(x.dtype), *args, **kwargs)


def _rounded(value: Any, dtype: torch.dtype) -> Any:
    """A fill value, rounded to `dtype`.

    IREE 3.14 leaves the rounding of a fill value to the host, which has no 16-bit floats.
    """
    if dtype not in NARROW or not isinstance(value, int | float) or not abs(value) <= torch.finfo(dtype).max:
        return value
    near = float(NUMPY[str(short_name(dtype))].type(value))
    return value if near == value else near


@rule(aten.constant_pad_nd.default)
def constant_pad(x: Tensor, padding: Sequence[int], value: float = 0) -> Any:
    """Constant padding.

    torch-mlir 20261001 reads out of bounds for padding that is negative, as a dynamic amount may be.
    """
    if is_static(*padding) and min(padding, default=0) >= 0 and x.dtype not in (torch.uint8, torch.bool):
        if not any(padding):
            return x
        return NotImplemented if (near := _rounded(value, x.dtype)) is value else aten.constant_pad_nd(x, padding, near)
    for axis, before, after in _padded_axes(x, padding):
        size = x.shape[axis]
        index = torch.arange(size + before + after) - before
        inside = (index >= 0) & (index < size)
        x = torch.where(along(inside, axis, x.ndim), take(x, axis, index * inside), as_tensor(value, x.dtype))
    return x


@family(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
@family(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def edge_pad(op: Any, x: Tensor, padding: Sequence[int]) -> Tensor:
    for axis, before, after in _padded_axes(x, padding):
        last = x.shape[axis] - 1
        index = torch.arange(last + 1 + before + after) - before
        x = take(x, axis, last - (last - index.abs()).abs() if "reflection" in op.name() else index.clamp(0, last))
    return x


def _padded_axes(x: Tensor, padding: Sequence[int]) -> list[tuple[int, int, int]]:
    pairs = enumerate(zip(padding[::2], padding[1::2], strict=True))
    return [(x.ndim - 1 - n, *pair) for n, pair in pairs if not all(statically_known_true(p == 0) for p in pair)]


@family(aten.tril.default, aten.triu.default)
def triangle(op: Any, x: Tensor, offset: int = 0) -> Tensor:
    """`tril` and `triu`. A bool result is a conjunction, in which the attention passes can find the causal term."""
    distance = positions(x, -1) - positions(x, -2)
    keep = distance <= offset if op is aten.tril.default else distance >= offset
    return keep & x if x.dtype == torch.bool else torch.where(keep, x, as_tensor(0, x.dtype))


@rule(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
def empty(sizes: Sequence[int], *_: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return torch.full(sizes, 0, dtype=dtype or torch.get_default_dtype())


@rule(aten.full_like.default)
def full_like(x: Tensor, value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype)


@rule(aten.full.default)
def full(sizes: Sequence[int], value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """`full` for bools and integers.

    torch-mlir 20261001 keeps only the lowest bit for a bool, and folds bytes into a constant of the wrong type.
    """
    if dtype == torch.uint8:
        return torch.full(sizes, value, dtype=torch.int32).to(dtype)
    if dtype == torch.bool and isinstance(value, int | float):
        return NotImplemented if isinstance(value, bool) else torch.full(sizes, bool(value), dtype=dtype)
    if dtype and not dtype.is_floating_point and isinstance(value, float):
        return torch.full(sizes, int(value), dtype=dtype)
    return NotImplemented


@rule(aten.arange.start_step)
def arange(start: Any, end: Any, step: Any = 1, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """`arange` in a wide type.

    torch-mlir 20261001 computes the length and each value in the result's own type, which may be too narrow.
    """
    whole = all(isinstance(value, int | torch.SymInt) for value in (start, end, step))
    dtype = dtype or (torch.int64 if whole else torch.get_default_dtype())
    if whole:
        return NotImplemented if dtype == torch.int64 else aten.arange.start_step(start, end, step).to(dtype)
    if not dtype.is_floating_point:
        return aten.arange.start_step(*map(torch.sym_int, (start, end, step))).to(dtype)
    steps = aten.arange.start_step(0, math.ceil((end - start) / step))
    return (steps.to(torch.promote_types(dtype, torch.float32)) * step + start).to(dtype)


@rule(aten.scalar_tensor.default)
def scalar_tensor(value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return torch.full((), value, dtype=dtype or torch.get_default_dtype())
