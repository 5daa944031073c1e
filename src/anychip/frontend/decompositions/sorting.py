"""Sorting and searching without IREE 3.14's sort, which is a bubble sort on one thread and misplaces NaNs.

Every order is stable, and NaN is the greatest value, as in PyTorch.
"""

from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.arithmetic import bits
from anychip.frontend.decompositions.axes import counting_type, is_static, pad_end, positions, wide
from anychip.frontend.decompositions.registry import aten, rule

_FEW = 1024  # up to here, comparing all pairs is cheaper than the passes of a radix sort
_GROUP = 8
_DIGIT = 4  # bits


def _keys(x: Tensor, descending: bool) -> Tensor:
    """Integers that rise in the order that is wanted."""
    keys = wide(x)
    if x.is_floating_point():
        pattern = bits(x)
        maximum = torch.iinfo(pattern.dtype).max
        keys = torch.where(x.isnan(), maximum, torch.where(pattern < 0, -(pattern & maximum), pattern))
    return ~keys if descending else keys


def _order(keys: Tensor, count: int) -> Tensor:
    """The places of the `count` least keys on the last axis, in order."""
    size = keys.shape[-1]
    if is_static(size, count) and size > 2 * _GROUP * count:
        return _order_by_groups(keys, count)
    if is_static(size) and size <= _FEW:
        return _order_by_pairs(keys, count)
    if is_static(count) and count <= _GROUP:
        return _order_one_by_one(keys, count)
    return _order_by_digits(keys)[..., :count]


def _order_by_pairs(keys: Tensor, count: int) -> Tensor:
    places = torch.arange(keys.shape[-1], dtype=torch.int32)
    own, other = keys.unsqueeze(-1), keys.unsqueeze(-2)
    ranks = ((other < own) | ((other == own) & (places < places[:, None]))).sum(-1, dtype=torch.int32)
    return (
        torch.where(ranks.unsqueeze(-2) == torch.arange(count, dtype=torch.int32)[:, None], places, 0).amax(-1).long()
    )


def _order_by_groups(keys: Tensor, count: int) -> Tensor:
    """Top-k in two rounds. The least keys all lie in the `count` groups whose own least keys are least."""
    padded = pad_end(keys, -keys.shape[-1] % _GROUP, torch.iinfo(keys.dtype).max)
    groups = _order(padded.unflatten(-1, (-1, _GROUP)).amin(-1), count)
    groups = groups.gather(
        -1, _order(groups.to(counting_type(keys.shape[-1])), count)
    )  # back in their first order, for the ties
    candidates = (groups.unsqueeze(-1) * _GROUP + torch.arange(_GROUP)).flatten(-2)
    return candidates.gather(-1, _order(padded.gather(-1, candidates), count))


def _order_one_by_one(keys: Tensor, count: int) -> Tensor:
    places, found = positions(keys, -1), []
    left, maximum = torch.ones_like(keys, dtype=torch.bool), torch.iinfo(keys.dtype).max
    for _ in range(count):
        minimum = torch.where(left, keys, maximum).amin(-1, keepdim=True)
        found.append(torch.where(left & (keys == minimum), places, keys.shape[-1] - 1).amin(-1, keepdim=True))
        left = left & (places != found[-1])
    return torch.cat(found, -1)


def _order_by_digits(keys: Tensor) -> Tensor:
    """A radix sort, from the lowest digit up."""
    limits = torch.iinfo(keys.dtype)
    unsigned, order = keys ^ limits.min, positions(keys, -1).expand(keys.shape)
    values, kind = torch.arange(1 << _DIGIT, dtype=torch.int32)[:, None], counting_type(keys.shape[-1])
    for shift in range(0, limits.bits, _DIGIT):
        digits = ((unsigned.gather(-1, order) >> shift) & ((1 << _DIGIT) - 1)).int().unsqueeze(-2)
        so_far = (digits == values).cumsum(-1, dtype=kind)
        totals = (digits == values).sum(-1, keepdim=True, dtype=kind)
        ranks = (so_far + totals.cumsum(-2, dtype=kind) - totals).gather(-2, digits.long()).squeeze(-2) - 1
        order = torch.zeros_like(order).scatter(-1, ranks.long(), order)
    return order


@rule(aten.topk.default)
def topk(x: Tensor, count: int, axis: int = -1, largest: bool = True, ordered: bool = True) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, torch.zeros((), dtype=torch.int64)
    order = _order(_keys(x.movedim(axis, -1), largest), count).movedim(-1, axis)
    return x.gather(axis, order), order


@rule(aten.sort.default)
def sort(x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    return topk(x, x.shape[dim] if x.ndim else 1, dim, descending)


@rule(aten.sort.stable)
def stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    return sort(x, dim, descending)


@rule(aten.kthvalue.default)
def kth_value(x: Tensor, k: int, axis: int = -1, keepdim: bool = False) -> list[Tensor]:
    found = [part.narrow(axis, k - 1, 1) if x.ndim else part for part in topk(x, k, axis, largest=False)]
    return found if keepdim else [part.squeeze(axis) for part in found]


@rule(aten.median.dim)
def median_along(x: Tensor, axis: int, keepdim: bool = False) -> list[Tensor]:
    lower = kth_value(x, (x.shape[axis] + 1) // 2 if x.ndim else 1, axis, keepdim)
    greatest = x.max(axis, keepdim)
    return [torch.where(greatest[0].isnan(), nan, found) for nan, found in zip(greatest, lower, strict=True)]


@rule(aten.median.default)
def median(x: Tensor) -> Tensor:
    return median_along(x.reshape(-1), 0)[0]


@rule(aten.searchsorted.Tensor)
def searchsorted(
    edges: Tensor, x: Tensor, *, right: bool = False, side: str | None = None, sorter: Tensor | None = None, **_: Any
) -> Tensor:
    """A search by counting. Counting needs no order, so `sorter` is of no use."""
    edges, x = edges.unsqueeze(-2) if edges.ndim > 1 else edges, x.unsqueeze(-1)
    return (~(edges > x if right or side == "right" else edges >= x)).sum(-1)


@rule(aten.bucketize.Tensor)
def bucketize(x: Tensor, edges: Tensor, **options: Any) -> Tensor:
    return searchsorted(edges, x, **options)
