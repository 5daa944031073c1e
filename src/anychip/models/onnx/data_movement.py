"""ONNX's ops that make, move or select elements."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn import functional

from anychip.core.dtypes import Array, short_name
from anychip.models.onnx.registry import Context, Value, as_size, number, op, require, single
from anychip.models.onnx.shape_folding import known

_FAR = 2**31 - 1  # a slice's bound that stands for "to the end"
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}

op("Shape", raw=True)(lambda x, *, start=0, end=None: known(x.shape[start:end]))
op("Size", raw=True)(lambda x: known([math.prod(x.shape)]).reshape(()))
op("Transpose")(lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.ndim)))))
op("Concat")(lambda *parts, axis: torch.cat(parts, axis))
op("Tile", sizes=("repeats",))(lambda x, repeats: x.repeat(list(map(as_size, repeats))))
op("Flatten")(lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
op("Trilu", known=("k",))(lambda x, k=None, *, upper=1: (x.triu if upper else x.tril)(0 if k is None else single(k)))


def _is(size: Any, value: int) -> bool:
    """Whether `size` is `value`, without deciding anything about a symbol."""
    return isinstance(size, int) and size == value


@op("Reshape", raw=True)
def _reshape(data: Value, given: Value | list[int], *, context: Context, allowzero: int = 0) -> Tensor:
    x = context.tensor(data)
    if isinstance(given, Tensor):
        require(isinstance(given.shape[0], int), "a rank that depends on the inputs")
        sizes = [
            own.where(own != 0, x.shape[n]) if n < x.ndim and not allowzero else own for n, own in enumerate(given)
        ]
        rest = x.numel() // torch.stack(sizes).prod().abs().clamp(min=1)
        return x.reshape([as_size(size.where(size != -1, rest)) for size in sizes])
    shape = np.ravel(given).tolist()
    return x.reshape([x.shape[n] if _is(size, 0) and not allowzero else size for n, size in enumerate(shape)])


@op("Squeeze", known=("axes",))
def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    for size in (x.shape[axis] for axis in np.ravel(axes or []).tolist()):
        if isinstance(size, torch.SymInt) and free_unbacked_symbols(size):
            torch._check(size == 1)
    return x.squeeze() if axes is None else x.squeeze(axes)


@op("Unsqueeze", known=("axes",))
def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@op("Expand", sizes=("shape",))
def _expand(x: Tensor, shape: list[Any]) -> Tensor:
    sizes = [1] * (x.ndim - len(shape)) + list(map(as_size, shape))
    x = x.reshape([1] * (len(sizes) - x.ndim) + list(x.shape))
    for axis, (own, size) in enumerate(zip(x.shape, sizes, strict=True)):
        if not _is(own, 1) and isinstance(size, torch.SymInt) and free_unbacked_symbols(size):
            torch._check((size == own) | (size == 1))
            sizes[axis] = 1
    return x.expand([own if _is(size, 1) else size for own, size in zip(x.shape, sizes, strict=True)])


@op("Split", sizes=("split",))
def _split(x: Tensor, split: Any = None, *, context: Context, axis: int = 0, num_outputs: int = 0) -> list[Tensor]:
    count, length = len(context.outputs), x.shape[axis]
    maximum = (length + count - 1) // count
    return list(
        torch.split(
            x, list(map(as_size, split or ())) or [*[maximum] * (count - 1), length - maximum * (count - 1)], axis
        )
    )


@op("Slice", known=("axes", "steps"), sizes=("starts", "ends"))
def _slice(x: Tensor, starts: list[Any], ends: list[Any], axes: Any = None, steps: Any = None) -> Tensor:
    for start, end, axis, step in zip(starts, ends, axes or range(len(ends)), steps or [1] * len(ends), strict=True):
        if step < 0:  # counted from the other end, a position p is -1 - p
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
            start = min(start, x.shape[axis] - 1) if start > 0 else start
        start = 0 if isinstance(start, int) and start <= -_FAR else start
        x = torch.ops.aten.slice(x, axis, start, None if isinstance(end, int) and end >= _FAR else end, step)
    return x


def _from_start(indices: Tensor, size: Any) -> Tensor:
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


@op("Gather", raw=True)
def _gather(data: Value, indices: Value, *, context: Context, axis: int = 0) -> Tensor:
    x = context.tensor(data)
    if not isinstance(indices, Tensor) and indices.ndim == 0:
        return x.select(axis, indices.item())
    positions, axis = _from_start(context.tensor(indices), x.shape[axis]), axis % x.ndim
    if axis == 0 and x.ndim == 2 and x.is_floating_point():
        return functional.embedding(positions, x)
    return x.index_select(axis, positions.reshape(-1)).reshape(*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])


op("anychip.Embedding")(lambda table, indices: functional.embedding(_from_start(indices, len(table)), table))
op("GatherElements")(lambda x, indices, *, axis=0: x.gather(axis, _from_start(indices, x.shape[axis])))


@op("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [torch.arange(x.shape[n]).reshape(-1, *[1] * (indices.ndim - 2 - n)) for n in range(batch_dims)]
    return x[(*batches, *indices.unbind(-1))]


@op("ScatterElements", "Scatter")
def _scatter(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    positions = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, positions, updates)
    return x.scatter_reduce(axis, positions, updates, _REDUCTIONS[reduction])


@op("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction in ("none", "add"):
        return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")
    leading = x.shape[: indices.shape[-1]]
    table = x.reshape(math.prod(leading), -1)
    rows = torch.arange(table.shape[0]).reshape(leading)[indices.unbind(-1)].reshape(-1, 1).expand(-1, table.shape[1])
    return _scatter(table, rows, updates.reshape(rows.shape), reduction=reduction).reshape(x.shape)


@op("ConstantOfShape", sizes=("shape",))
def _filled(shape: list[Any], *, context: Context, value: Array | None = None) -> Tensor:
    dtype = context.dtype("f32" if value is None else str(short_name(value.dtype)))
    return torch.full(list(map(as_size, shape)), 0 if value is None else number(value, dtype), dtype=dtype)


@op("Range", raw=True)
def _range(start: Value, limit: Value, delta: Value, *, context: Context, stash_type: int = 1) -> Tensor:
    if any(isinstance(x, Tensor) for x in (start, limit, delta)):
        first, end, step = (context.tensor(x).reshape(()) for x in (start, limit, delta))
        count = ((end - first) / step).ceil() if step.is_floating_point() else -((first - end) // step)
        return torch.arange(as_size(count.long().clamp(min=0))).to(step.dtype) * step + first
    return torch.arange(start.item(), limit.item(), delta.item(), dtype=context.tensor(delta).dtype)


@op("OneHot", known=("depth",))
def _one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    count = torch.sym_int(single(depth))
    hits = _from_start(indices, count).unsqueeze(-1) == torch.arange(count)
    return torch.where(hits, values[1], values[0]).movedim(-1, axis)


@op("Pad", known=("pads", "axes"), raw=True)
def _pad(
    data: Value, pads: list[Any], value: Any = None, axes: Any = None, *, context: Context, mode: str = "constant"
) -> Tensor:
    x = context.tensor(data)
    sides = {axis % x.ndim: pads[n :: len(pads) // 2] for n, axis in enumerate(axes or range(x.ndim))}
    for axis, (before, after) in sides.items():  # cropping comes first, and the rest is what gets repeated
        if mode != "constant" and any(isinstance(side, int) and side < 0 for side in (before, after)):
            start, stop = max(-before, 0), x.shape[axis] - max(-after, 0)
            x, sides[axis] = x.narrow(axis, start, stop - start), [max(before, 0), max(after, 0)]
    if mode == "constant":
        widths = [width for axis in reversed(range(x.ndim)) for width in sides.get(axis, (0, 0))]
        if isinstance(value, Tensor):
            return torch.where(functional.pad(torch.ones_like(x), widths) != 0, functional.pad(x, widths), value)
        fill = value if isinstance(value, float) else number(value, x.dtype) if value is not None and value.size else 0
        return functional.pad(x, widths, value=fill)
    for axis, (before, after) in sides.items():
        if _is(before, 0) and _is(after, 0):
            continue
        require(before >= 0 and after >= 0, f"cropping with the mode {mode}")
        positions, length = torch.arange(-before, x.shape[axis] + after), x.shape[axis]
        if mode == "reflect":
            positions = length - 1 - (positions % torch.sym_max(2 * length - 2, 1) - (length - 1)).abs()
        x = x.index_select(axis, positions % length if mode == "wrap" else positions.clamp(0, length - 1))
    return x


@op("DepthToSpace")
def _to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x
    return functional.pixel_shuffle(x, blocksize)


@op("SpaceToDepth")
def _to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = functional.pixel_unshuffle(x, blocksize)
    return torch.unflatten(x, 1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x
