"""Heavy ops with elementwise work beside them, which a GPU does in their kernels. `INLINED` has what each one gets."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, randint, randn

from cases import operators
from cases.attention import keep, scores

CASES, INLINED = {}, {}


def case(inlined, *shapes, **options):
    def register(function):
        INLINED[function.__name__] = inlined
        operators.case(*shapes, cases=CASES, **options)(function)

    return register


def _layers(kind, *args, count, **options):
    return lambda: nn.ModuleList(kind(*args, **options) for _ in range(count))


def _tokens(batch, length):
    return randn(batch, length, 200), randn(batch, length, 248), randn(batch, 1, 248)


@case(
    ["out"] * 4,
    inputs=_tokens,
    axes=[(0, 1), (0, 1), (0,)],
    sizes=[(2, 5), (3, 47), (1, 1), (9, 2501)],
    m=_layers(nn.Linear, 200, 248, count=4),
)
def after_products(x, y, gate, m):
    """The last is also a result itself."""
    kept = m[3](x + 3)
    return y + gate * m[0](x), y * m[1](x + 1) + y.flip(1), (m[2](x + 2).abs() + 1).log(), F.softsign(kept), kept


@case(["x", "out", "out x", "out x"], (2, 33, 40), (33, 16), m=_layers(nn.Linear, 40, 48, count=4))
def other_places_and_types(x, table, m):
    """A transposed result stays a kernel of its own."""
    heads = (m[0](x).view(2, 33, 3, 16) * table[:, None]).transpose(1, 2).contiguous()
    shifted = m[1](x + 1) + F.pad(table, (8, 24), value=2.0)
    return heads, shifted, (m[2](x + 2) * 1e-4).float().exp().floor().clamp(2, 3).long(), m[3](x + 3).mT.sqrt().isinf()


@case(
    ["out"] * 4,
    inputs=lambda batch: (randn(batch, 11, 13, 64),),
    axes=[(0,)],
    sizes=[(2,), (1,), (5,)],
    m=lambda: nn.ModuleList(nn.Conv2d(64, 64, 3, 2, 1, groups=groups) for groups in (1, 4, 64)),
)
def after_windows(x, m):
    x = x.permute(0, 3, 1, 2)
    first, second, third = (layer(x) for layer in m)
    images = F.leaky_relu(first, 0.1), F.elu(second), third * x[:, :, :1, :1], F.max_pool2d(x, 2).abs() * 3
    return [image.permute(0, 2, 3, 1) for image in images]


@case(
    ["out"] * 2,
    inputs=lambda batch: (randn(batch, 14, 30, 128), randn(batch, 7, 15, 256)),
    axes=[(0,), (0,)],
    sizes=[(2,), (301,)],
    m=lambda: nn.ModuleList(nn.Conv2d(128, 256, *x) for x in ((2, 2), (3, 2, 1))),
)
def after_large_windows(x, y, m):
    """On Hopper, these are boxes of pixels."""
    first, second = (layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) for layer in m)
    return first * y + y[:, :1], second.abs() * y[:1, :, :1]


@case(
    ["x", "out x"],
    (3, 9, 7, 88),
    (3, 1, 1, 88),
    (70, 88),
    convolution=partial(nn.Conv2d, 88, 24, 1),
    linear=partial(nn.Linear, 88, 32),
)
def before_products(x, scale, y, convolution, linear):
    """Past the last input, the second prologue would make infinities."""
    image = convolution((x * scale).permute(0, 3, 1, 2))
    return image.permute(0, 2, 3, 1), linear(torch.where(y == 0, math.inf, y)).abs()


def _attending(batch, length):
    q, k, v = randn(3, batch, 4, length, 24)
    return q, k, v, randn(batch, 4, length, 10), randint(10, (length, length)), keep(batch, 1, length, length)


@case(["mask"] * 4, inputs=_attending, axes=[(0, 2)] * 4 + [(0, 1), (0, 2, 3)], sizes=[(2, 9), (3, 67), (1, 2)])
def in_attention(q, k, v, table, buckets, mask):
    place, slopes = torch.arange(q.shape[2]), torch.arange(4)[:, None, None] / -8
    gathered = table.gather(3, buckets.expand(*q.shape[:2], -1, -1))
    distant = torch.where(mask, (place - place[:, None]).abs() * slopes, -math.inf).to(q.dtype)
    return [
        (scores(q, k) + gathered + gathered.mT).masked_fill(~mask, -1e4).softmax(-1) @ v,
        F.scaled_dot_product_attention(q, k, v, distant),
        F.scaled_dot_product_attention(k, q, v, mask & (table[..., :1] > -1)),
        F.scaled_dot_product_attention(v, k, q, table[..., :1] * table[..., 1:2].mT),
    ]
