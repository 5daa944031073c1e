"""Elementary functions that torch-mlir or IREE lack, or get wrong at the ends of their range."""

import math

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import wide
from anychip.frontend.decompositions.registry import aten, rule


@rule(aten.hypot)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = torch.maximum(wide(x).abs(), wide(y).abs()), torch.minimum(wide(x).abs(), wide(y).abs())
    size = torch.where(large == 0, 0.0, large * (1 + (small / large) ** 2).sqrt())
    return torch.where(x.isinf() | y.isinf(), math.inf, size).to(x.dtype)
