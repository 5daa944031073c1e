"""Normalisations and softmax, computed in at least f32 and without reference to strides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import along, is_static, wide
from anychip.frontend.decompositions.registry import aten, rule


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = x.mean(list(axes), keepdim=True)
    if all(is_static(x.shape[axis]) and x.shape[axis] == 1 for axis in axes):  # a Vulkan driver makes x - x zero
        mean = torch.where(x.isfinite(), mean, torch.nan)
    return mean, ((x - mean) * (x - mean)).mean(list(axes), keepdim=True)


def _by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * along(wide(weight), 1, x.ndim)
    return x if bias is None else x + along(wide(bias), 1, x.ndim)


@rule(aten._native_batch_norm_legit_no_training.default)
def frozen_batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    scale = (wide(variance) + eps).rsqrt()
    scale = scale if weight is None else scale * wide(weight)
    return _by_channel(wide(x) - along(wide(mean), 1, x.ndim), scale, bias), x.new_zeros(0), x.new_zeros(0)


@rule(aten._native_batch_norm_legit.no_stats)
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    mean, variance = _moments(wide(x), [0, *range(2, x.ndim)])
    scale = (variance + eps).rsqrt()
    return _by_channel((wide(x) - mean) * scale, weight, bias), mean.flatten(), scale.flatten()


rule(aten._native_batch_norm_legit_functional.default)(
    torch._decomp.decomposition_table[aten._native_batch_norm_legit_functional.default]
)


@rule(aten.native_group_norm.default)
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, ...]:
    """Group norm by way of each channel's moments, which one pass finds whether channels come first or last."""
    x, image, grouped = wide(x), range(2, x.ndim), (batch, groups, channels // groups)

    def spread(values: Tensor) -> Tensor:
        return values.expand(grouped).reshape(batch, channels, *[1] * len(image))

    means, variances = _moments(x, image) if image else (x, torch.zeros_like(x))
    mean, between = _moments(means.reshape(grouped), [2])
    scale = (between + variances.reshape(grouped).mean(2, keepdim=True) + eps).rsqrt()
    y = _by_channel((x - spread(mean)) * _by_channel(spread(scale), weight, None), None, bias)
    return y, mean.squeeze(2), scale.squeeze(2)


@rule(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    mean, variance = _moments(wide(x), range(x.ndim - len(shape), x.ndim))
    scale = (variance + eps).rsqrt()
    y = (wide(x) - mean) * scale
    y = y if weight is None else y * wide(weight)
    return y if bias is None else y + wide(bias), torch.where(variance.isnan(), variance, mean), scale


@rule(aten._softmax.default)
def softmax(x: Tensor, axis: int, half_to_float: bool) -> Any:
    """Softmax of a scalar, or into a wider type. Any other is kept for the attention pass, and expanded after it."""
    if not x.ndim:
        return torch.where(x.isfinite(), torch.ones_like(x), torch.nan)
    return aten._softmax(x.float(), axis, False) if half_to_float else NotImplemented


@rule(aten._log_softmax.default)
def log_softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    shifted = wide(x) - wide(x).amax(axis, keepdim=True)
    return shifted - shifted.exp().sum(axis, keepdim=True).log()
