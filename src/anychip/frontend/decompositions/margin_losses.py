"""Margin losses. PyTorch 2.13's decompositions count the labels after a -1, and pass on NaNs that its kernels drop."""

import torch
from torch import Tensor
from torch.nn import _reduction

from anychip.frontend.decompositions.axes import wide
from anychip.frontend.decompositions.registry import at_export, aten

_MEAN, _SUM = 1, 2


def _reduced(losses: Tensor, x: Tensor, reduction: int) -> Tensor:
    """`losses` has one for each row of `x`."""
    return (losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses).to(x.dtype)


def multi_margin_loss(
    x: Tensor, target: Tensor, p: float, margin: float, weight: Tensor | None, reduction: str, **legacy: bool | None
) -> Tensor:
    """In place of the function in `torch.nn.functional`, since export breaks up its op before any rule sees it."""
    if any(flag is not None for flag in legacy.values()):
        reduction = _reduction.legacy_get_string(legacy["size_average"], legacy["reduce"])
    scores, labels = torch.atleast_2d(wide(x)), target.reshape(-1, 1)
    excess = margin - scores.gather(1, labels) + scores
    counted = (excess > 0) & (torch.arange(scores.shape[1]) != labels)
    losses = torch.where(counted, excess**p, 0).mean(1)
    losses = losses if weight is None else losses * wide(weight).reshape(-1).gather(0, labels[:, 0])
    return _reduced(losses.reshape(target.shape), x, _reduction.get_enum(reduction))


@at_export(aten.multilabel_margin_loss_forward.default)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    scores, labels = torch.atleast_2d(wide(x)), torch.atleast_2d(target)
    listed = (labels == -1).cumsum(1) == 0
    is_label = ((labels[:, :, None] == torch.arange(scores.shape[1])) & listed[:, :, None]).any(1)
    excess = 1 - scores.gather(1, labels * listed)[:, :, None] + scores[:, None]
    losses = torch.where((excess > 0) & listed[:, :, None] & ~is_label[:, None], excess, 0).sum(1).mean(1)
    return _reduced(losses.reshape(x.shape[:-1]), x, reduction), is_label.to(x.dtype).reshape(target.shape)
