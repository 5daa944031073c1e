"""ONNX's ops on the bits of a number."""

import torch
from torch import Tensor
from torch.nn import functional

from anychip.core.dtypes import torch_dtype
from anychip.models.onnx.reading import check_type
from anychip.models.onnx.registry import op, require


@op("BitShift")
def _shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"), f"the direction {direction}")
    return (torch.bitwise_left_shift if direction == "LEFT" else torch.bitwise_right_shift)(x, count)


@op("BitCast")
def _reinterpret(x: Tensor, *, to: int) -> Tensor:
    dtype: torch.dtype = torch_dtype(check_type(to, "a cast"))
    require(dtype.itemsize == x.itemsize, "reading the bits of a type of another width")
    return x.to(dtype) if x.dtype == torch.bool else x.view(dtype)


@op("Pack")
def _pack(
    codes: Tensor, *, axis: int = -1, bits: int = 0, radix: int = 0, group_size: int = 1, output_type: int = 2
) -> Tensor:
    """A group of codes makes one number, and the numbers' bits follow each other, the lowest first."""
    check_type(output_type, "the packed codes")
    radix = radix or 1 << bits
    numbers = _joined(codes.movedim(axis, -1).long(), radix, group_size)
    digits = numbers.unsqueeze(-1) >> torch.arange((radix**group_size - 1).bit_length()) & 1
    return _joined(digits.flatten(-2), 2, 8).to(torch.uint8).movedim(-1, axis)


def _joined(digits: Tensor, radix: int, count: int) -> Tensor:
    """The number that each `count` digits of the last axis make."""
    groups = (digits.shape[-1] + count - 1) // count
    padded = functional.pad(digits, (0, groups * count - digits.shape[-1])).reshape(*digits.shape[:-1], groups, count)
    return (padded * torch.tensor([radix**n for n in range(count)])).sum(-1)
