"""Each shader kernel in each of its forms, on sizes that leave tails and that cross its bands."""

import torch
import torch.nn.functional as F
from helpers.harness import Lambda, dynamic
from torch import nn, randn

from cases.operators import Case

DTYPES = ("f32", "f16", "bf16")
sdpa = F.scaled_dot_product_attention


def linear_layers():
    """Aligned rows, odd ones, rows of whole fours, a matrix that is given the other way round, and a large one."""

    def layers(x, few, first, second, third, turned, large):
        wide = F.gelu(first(x))
        return wide, second(wide) + x, third(x[:, :132]).relu(), x @ turned, large(few)

    parts = {"first": nn.Linear(136, 203), "second": nn.Linear(203, 136, bias=False), "third": nn.Linear(132, 4100)}
    module = Lambda(layers, **parts, turned=nn.Parameter(randn(136, 144) / 12), large=nn.Linear(2176, 1930))
    first, *others = ((randn(rows, 136), randn(rows % 40, 2176)) for rows in (5, 1, 3, 79, 530))
    return Case(module, first, dynamic((0,), (0,)), others)


def batched_products():
    def products(x, y, z):
        return x @ y, x @ z.mT, z.mT @ x

    def inputs(rows):
        return randn(2, 3, rows, 40), randn(2, 3, 40, 72), randn(2, 3, rows, 40)

    rows = {2: torch.export.Dim("rows")}
    return Case(Lambda(products), inputs(5), ((rows, None, rows),), [inputs(1), inputs(141)])


def convolutions():
    """A stem, strides and dilations, a pointwise one with a residual, groups, and windows of one channel."""

    def layers(image, stem, dilated, pointwise, grouped, depthwise, odd):
        x = stem(image).relu()
        pooled = F.max_pool2d(x - 1, 3, 2, 1), F.avg_pool2d(x, 2), F.max_pool2d(image, (2, 9), 1)
        return dilated(x), (pointwise(x) + x).relu(), grouped(x), F.silu(depthwise(x)), odd(image), *pooled

    module = Lambda(
        layers,
        stem=nn.Conv2d(3, 24, 5, 2, 2),
        dilated=nn.Conv2d(24, 70, (3, 2), (1, 2), (2, 1), 2),
        pointwise=nn.Conv2d(24, 24, 1),
        grouped=nn.Conv2d(24, 36, 3, padding=1, groups=6),
        depthwise=nn.Conv2d(24, 24, 3, 2, 1, groups=24),
        odd=nn.Conv2d(3, 3, 3, padding=1, groups=3, bias=False),
    )
    return Case(module, (randn(2, 3, 19, 22),), dynamic((0,)), [(randn(batch, 3, 19, 22),) for batch in (1, 7)])


def attention():
    """Grouped heads with a mask that hides whole rows, a causal window, a bias, and heads that are odd or wide."""

    def forms(q, k, v, keep, bias, wide):
        place = torch.arange(q.shape[2])
        window = (place <= place[:, None]) & (place > place[:, None] - 40)
        odd = [x[..., :19] for x in (q[:, :2], k, v)]
        return (
            sdpa(q, k, v, keep, enable_gqa=True),
            sdpa(q, k, v, window, enable_gqa=True),
            sdpa(*odd, bias),
            sdpa(wide, wide.flip(-1), wide, is_causal=True),
        )

    def inputs(length):
        keep = torch.rand(2, 1, length, length) > 0.4
        keep[0, :, 0] = False
        q, k, v = (randn(2, heads, length, width) for heads, width in ((4, 24), (2, 24), (2, 40)))
        return q, k, v, keep, randn(1, 2, length, length), randn(1, 1, length, 72)

    one = {2: (length := torch.export.Dim("length"))}
    return Case(Lambda(forms), inputs(7), ((one, one, one, *[one | {3: length}] * 2, one),), [inputs(1), inputs(150)])


def reductions():
    def folds(x, norm):
        return norm(x), x[:, :768].softmax(-1), x.sum(0), x.amax(-1), x[:, :7].mean(-1)

    return Case(Lambda(folds, norm=nn.LayerNorm(776)), (randn(5, 776),), dynamic((0,)), [(randn(301, 776),)])


CASES = {make.__name__: make for make in (linear_layers, batched_products, convolutions, attention, reductions)}
