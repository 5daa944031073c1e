"""ONNX's ops on the bits of a number."""

import torch
from torch import Tensor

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
