"""Small steps on axes and types that rules share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from anychip.frontend.decompositions.registry import aten

NARROW = (torch.float16, torch.bfloat16)


def is_static(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_empty(x: Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in x.shape)


def wide(x: Tensor) -> Tensor:
    """`x` in a type that can be summed and compared: f32 for 16-bit floats, and a signed one for bools and bytes."""
    return x.float() if x.dtype in NARROW else x.int() if x.dtype in (torch.bool, torch.uint8) else x


def as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype)
    if isinstance(value, int) and dtype != torch.bool and not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        value = (value - limits.min) % (1 << limits.bits) + limits.min
    return torch.full((), value, dtype=dtype)


def extreme(dtype: torch.dtype, sign: int) -> float:
    """The greatest value of `dtype`, or with a negative `sign` its least."""
    if dtype.is_floating_point:
        return sign * float("inf")
    return torch.iinfo(dtype).max if sign > 0 else torch.iinfo(dtype).min


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along one axis."""
    for position in range(rank):
        vector = vector if position == axis % rank else vector.unsqueeze(position)
    return vector


def positions(x: Tensor, axis: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return along(torch.arange(x.shape[axis], dtype=dtype), axis, x.ndim)


def counting_type(maximum: int) -> torch.dtype:
    """The quickest type that holds every count and position up to `maximum`."""
    return torch.int32 if statically_known_true(maximum < 2**31) else torch.int64


def take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """The axes of `index` replace `axis`."""
    result: Tensor = aten.index.Tensor(x, [*[None] * (axis % x.ndim), index])
    return result


def pad_end(x: Tensor, count: int, value: float = 0) -> Tensor:
    """Lengthen the last axis."""
    return x if is_static(count) and not count else torch.constant_pad_nd(x, [0, count], value)


def per_axis(values: int | Sequence[int], count: int) -> list[int]:
    """A number for each axis. PyTorch lets one number stand for all axes."""
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values
