"""Trace the products of a mixture of experts as `anychip.grouped_linear`."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anychip.frontend.decompositions.registry import Unsupported
from anychip.ops.grouped_linear import GROUPED_LINEAR, UNGATED

_GROUPED_LINEAR = GROUPED_LINEAR.torch_op  # defined now, since during an export that would look like a change of state


def checked(chosen: Tensor, experts: int) -> Tensor:
    """The chosen experts as the op takes them. They go through a lookup, which is guarded like any other."""
    return torch.arange(experts, dtype=torch.int32, device=chosen.device)[chosen]


def layer(x: Tensor, weight: Tensor, bias: Tensor | None, chosen: Tensor, shares: Tensor | None = None) -> Tensor:
    """`weight` is [experts, outputs, inputs], and `x` [rows, slots, inputs], or has one slot for all."""
    shares = None if shares is None else shares.float()
    operands = x.to(weight.dtype), weight.flatten(0, 1), bias, chosen, shares
    return _GROUPED_LINEAR(*operands, weight.shape[0], *UNGATED)  # type: ignore[no-any-return]


def grouped_mm(
    x: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    """`torch._grouped_mm`. It leaves the rows after the last group undefined, and here they are zeros."""
    if bias is not None or out_dtype not in (None, x.dtype):
        raise Unsupported(
            "is a grouped_mm with a bias or an out_dtype. Add the bias and convert the result afterwards."
        )
    if offs is None:
        return torch.bmm(x, mat2)
    if (x.ndim, mat2.ndim) != (2, 3) or not isinstance(experts := mat2.shape[0], int):
        raise Unsupported("is a grouped_mm that does not group the rows of a matrix among a fixed number of others.")
    groups = (torch.arange(x.shape[0], dtype=offs.dtype, device=x.device)[:, None] >= offs).sum(1, keepdim=True)
    products = layer(x[:, None], mat2.mT, None, groups.clamp(max=experts - 1).int())
    return torch.where(groups < experts, products[:, 0], 0)


# For a program that was exported elsewhere.
DECOMPOSITIONS = {torch.ops.aten._grouped_mm.default: grouped_mm}


class GroupedMode(TorchFunctionMode):
    """A function mode that traces `grouped_mm`, which export takes only in bf16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and func is torch._grouped_mm:
            return grouped_mm(*args, **kwargs or {})
        return func(*args, **kwargs or {})
