"""Attention in the forms that models write it, and in every way that a row can be masked."""

import math

import torch
import torch.nn.functional as F
from helpers.harness import Lambda, dynamic
from torch import randn

from cases.operators import Case

sdpa = F.scaled_dot_product_attention
LOWEST = torch.finfo(torch.float32).min


def keep(*shape):
    """Some rows see no key at all."""
    mask = torch.rand(shape) > 0.4
    mask[0, ..., 0, :] = False
    return mask


def scores(q, k):
    return q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])


def masked_rows(q, k, v, mask):
    """Each form has scores of its own, since scores that are used twice have to be kept in memory."""
    hidden, lowest = (torch.zeros(mask.shape).masked_fill(~mask, fill) for fill in (-math.inf, LOWEST))
    return [
        *(sdpa(q, k, v, form) for form in (mask, hidden, lowest)),
        *((scores(q + n, k) + form).softmax(-1) @ v for n, form in enumerate((hidden, lowest))),
        *(
            scores(q, k + n).masked_fill(~mask, fill).softmax(-1) @ v
            for n, fill in enumerate((-math.inf, LOWEST, -1e9), 1)
        ),
    ]


def causal_forms(q, k, v, padding):
    length = q.shape[2]
    position, ones = torch.arange(length), torch.ones(length, length, dtype=torch.bool)
    return [
        sdpa(q, k, v, is_causal=True),
        sdpa(q, k, v, (position <= position[:, None]) & padding),
        sdpa(q, k, v, (position < position[:, None]) & padding),
        sdpa(q, k, v, ones.tril() & (position > position[:, None] - 3)),
        sdpa(q, k, v, ones.triu()),
        scores(q, k).masked_fill(ones.triu(1), -math.inf).softmax(-1) @ v,
    ]


def grouped_heads(q, k, v, bias):
    repeated = [x.repeat_interleave(3, 1) for x in (k, v)]
    return [
        sdpa(q, k, v, bias, enable_gqa=True, scale=0.3),
        sdpa(q, *repeated, is_causal=True),
        sdpa(q, k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1)),
        (scores(q, k[:, :1]) + bias).softmax(-1) @ v[:, :1],
    ]


def other_ranks(x, bias):
    flat, deep = x.flatten(0, 1), x.unflatten(1, (2, 2))
    return [
        sdpa(x[0, 0], x[1, 0], x[1, 1]),
        sdpa(flat, flat, flat, bias),
        sdpa(deep, deep[:1], deep[:1], bias),
        torch.bmm(torch.bmm(flat, flat.mT).mul(0.2).softmax(2), flat),
        torch.einsum("bhqk,bhkd->bhqd", (torch.einsum("bhqd,bhkd->bhqk", x, x) * 0.1).softmax(-1), x),
    ]


def computed_biases(q, k, v, bias, mask):
    """Biases and fills around views of the batch. A bias of either infinity is not a fill."""
    batch, heads, length, _ = q.shape
    flat_q, flat_k, flat_v = (x.flatten(0, 1) for x in (q, k, v))
    slopes = (torch.arange(heads).repeat(batch)[:, None, None] * torch.arange(length) / -8).to(q.dtype)
    ends = bias.masked_fill(bias > 1.9, math.inf).masked_fill(bias < -0.5, -math.inf)
    by_window = (scores(q + 1, k) + bias).view(batch, 2, -1, length, length) + bias[:2, None]
    by_head = torch.baddbmm(slopes, flat_q, flat_k.mT, alpha=0.2).view(batch, heads, length, length)
    return [
        (by_head + bias[0]).softmax(-1) @ v,
        by_window.view(batch, heads, length, length).softmax(-1) @ v,
        torch.bmm((scores(q + 2, k) + bias).softmax(-1).flatten(0, 1), flat_v),
        ((q @ (k + 1).mT + bias) * 0.2).masked_fill(~mask, -math.inf).softmax(-1) @ v,
        (scores(q, k + 2) + ends).masked_fill(~mask, -1e4).softmax(-1) @ v,
        ((q + 3).float() @ k.float().mT / 5 + bias).softmax(-1).to(v.dtype) @ v,
    ]


def joined_projection(x):
    q, k, v = x.unflatten(-1, (3, 2, 20)).permute(2, 0, 3, 1, 4)
    return [sdpa(q, k, v).transpose(1, 2).flatten(2), sdpa(q[:, :, -1:], k[..., ::1, :], v[..., 4:])]


def _case(function, make, axes, *sizes):
    def build():
        torch.manual_seed(0)
        first, *others = (make(*size) for size in sizes)
        return Case(Lambda(function), first, axes and dynamic(*axes), tuple(others))

    return build


def _qkv(batch, queries, keys, heads=2, kv_heads=2):
    return randn(batch, heads, queries, 24), randn(batch, kv_heads, keys, 24), randn(batch, kv_heads, keys, 24)


CASES = {
    "masked_rows": _case(
        masked_rows,
        lambda b, n, m: (*_qkv(b, n, m), keep(b, 1, n, m)),
        [(0, 2), (0, 2), (0, 2), (0, 2, 3)],
        *[(2, 5, 9), (3, 70, 131), (1, 1, 1)],
    ),
    "causal_forms": _case(
        causal_forms,
        lambda b, n: (*_qkv(b, n, n), keep(b, 1, 1, n)),
        [(0, 2), (0, 2), (0, 2), (0, 3)],
        *[(2, 9), (3, 131), (1, 1)],
    ),
    "grouped_heads": _case(
        grouped_heads, lambda n, m: (*_qkv(2, n, m, 6), randn(6, n, m)), [(2,), (2,), (2,), (1, 2)], (5, 9), (67, 3)
    ),
    "computed_biases": _case(
        computed_biases,
        lambda b, n: (*_qkv(b, n, n, 4, 4), randn(4, n, n), keep(b, 1, n, n)),
        [(0, 2), (0, 2), (0, 2), (1, 2), (0, 2, 3)],
        *[(2, 9), (3, 67), (1, 2)],
    ),
    "other_ranks": _case(other_ranks, lambda: (randn(2, 4, 7, 8), randn(7, 7)), None, ()),
    "joined_projection": _case(joined_projection, lambda b, n: (randn(b, n, 120),), [(0, 1)], (2, 9), (3, 67), (1, 1)),
}
