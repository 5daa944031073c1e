"""ONNX's ops that put elements at computed positions."""

import math
from typing import Any

import torch
from torch import Tensor

from anychip.models.onnx.registry import Context, op, require


def _along(positions: Tensor, axis: int, rank: int) -> Tensor:
    return positions.reshape([-1 if n == axis % rank else 1 for n in range(rank)])


@op("EyeLike")
def _eye(x: Tensor, *, context: Context, dtype: int = 0, k: int = 0) -> Tensor:
    diagonal = torch.arange(x.shape[0])[:, None] + k == torch.arange(x.shape[1])
    return diagonal.to(context.dtype_for(dtype) if dtype else x.dtype)


@op("ReverseSequence")
def _reverse(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    steps, ends = _along(torch.arange(x.shape[time_axis]), time_axis, x.ndim), _along(lengths, batch_axis, x.ndim)
    return x.gather(time_axis, torch.where(steps < ends, ends - 1 - steps, steps).expand(x.shape))


@op("TensorScatter")
def _write_cache(cache: Tensor, update: Tensor, starts: Any = None, *, axis: int = -2, mode: str = "linear") -> Tensor:
    require(mode in ("linear", "circular"), f"the mode {mode}")
    positions = _along(torch.arange(update.shape[axis]), axis, cache.ndim)
    positions = positions if starts is None else positions + _along(starts, 0, cache.ndim)
    positions = positions % cache.shape[axis] if mode == "circular" else positions
    return cache.scatter(axis, positions.expand(update.shape), update)


@op("Col2Im", known=("image", "block"))
def _fold(
    x: Tensor, image: list[Any], block: list[int], *, dilations: Any = None, pads: Any = None, strides: Any = None
) -> Tensor:
    rank = len(image)
    dilations, strides, pads = dilations or [1] * rank, strides or [1] * rank, pads or [0] * 2 * rank
    padded = [size + pads[n] + pads[n + rank] for n, size in enumerate(image)]
    index = torch.zeros([1] * 2 * rank, dtype=torch.int64)  # in the padded image, by tap and then by window
    for n, size in enumerate(padded):
        windows = torch.arange((size - (block[n] - 1) * dilations[n] - 1) // strides[n] + 1) * strides[n]
        taps = torch.arange(block[n]) * dilations[n]
        index = index * size + _along(taps, n, 2 * rank) + _along(windows, rank + n, 2 * rank)
    terms = x.unflatten(1, (-1, math.prod(block))).flatten(2)
    sums = x.new_zeros(*terms.shape[:2], math.prod(padded)).scatter_add(2, index.flatten().expand(terms.shape), terms)
    result = sums.reshape(*terms.shape[:2], *padded)
    for n, size in enumerate(image):
        result = result.narrow(2 + n, pads[n], size)
    return result


@op("MaxUnpool", known=("shape",))
def _unpool(
    x: Tensor, indices: Tensor, shape: Any = None, *, kernel_shape: list[int], pads: Any = None, strides: Any = None
) -> Tensor:
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    sizes = [(x.shape[2 + n] - 1) * strides[n] + kernel_shape[n] - pads[n] - pads[n + rank] for n in range(rank)]
    shape = shape or [*x.shape[:2], *sizes]
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten()).reshape(shape)
