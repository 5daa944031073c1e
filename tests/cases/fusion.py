"""Programs without heavy ops, which become generated kernels alone, in the form of `cases.operators`.

Between them they reach each form of loop nest, with tails on every axis.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import randint, randn

from cases import operators

CASES = {}
case = partial(operators.case, cases=CASES)


def _floats(*shapes):
    return lambda *sizes: tuple(randn(shape(*sizes) if callable(shape) else shape) for shape in shapes)


@case((3, 37, 21), (21,), (37, 1))
def broadcasts(x, column, row):
    y = F.silu(x * column + row)
    return y, (y.tanh() > row).long() * 3 - 1, torch.where(y < 0, y.abs().sqrt(), (y + 1).log() / (row * row + 1))


@case(inputs=_floats(lambda b, n: (b, n, 40), lambda b, n: (b, 40, n)), axes=[(0, 1), (0, 2)], sizes=[(2, 35), (3, 70)])
def transposes(x, y):
    return (x.mT * 2 + y).contiguous(), (x - y.mT).permute(1, 0, 2).contiguous()


@case((2, 3, 9, 22), (2, 9, 22, 3), (35, 58), (35, 58))
def interleavings(planes, pixels, left, right):
    shuffled = torch.cat([left, right], 1).view(35, 2, 58).mT.flatten(1)
    turned = torch.stack([-left[:, 1::2], left[:, ::2]], -1).flatten(1)
    first, last = planes.permute(0, 2, 3, 1).contiguous(), pixels.permute(0, 3, 1, 2).contiguous()
    return first, last, shuffled, turned, F.pixel_shuffle(left.view(1, 35, 2, 29)[:, :32], 2)


@case(inputs=_floats(lambda n: (n, 7, 20), lambda n: (n, 5, 20)), axes=[(0,), (0,)], sizes=[(3,), (11,)])
def joins(x, y):
    joined = torch.cat([y.exp(), x, y[:, 1:3] * x[:, :1]], 1)
    return F.pad(joined, (3, 14, 1, 0), value=2.0) + 1, torch.cat([x[..., 10:], -x[..., :10]], -1) * x


@case(inputs=lambda: (randn(37, 64), randn(50, 32), randint(50, (37, 2)), randn(())))
def parts_that_fill_blocks(x, table, ids, number):
    shared = x.exp()
    parts = [shared, table[ids[:, 0]], number.expand(37, 32), shared * x, F.embedding(ids[:, 1], table), x[:, :5]]
    return torch.cat(parts, 1) + 1


@case((4, 10), (4, 33))
def many_parts(x, y):
    return torch.cat([(x + n if n % 2 else y[:, n : n + 3]) for n in range(27)], 1)


@case(inputs=lambda: (randn(50, 24), randint(50, (3, 19)), randn(3, 19, 50), randint(-24, 24, (7,))))
def gathers(table, ids, scores, columns):
    picked = scores.gather(2, ids[..., None].expand(-1, -1, 4))
    return F.embedding(ids, table) * 2, picked + 1, table[:, columns].exp(), table.index_select(0, (columns > 0).long())


@case((1,), (30, 7))
def equal_results(x, y):
    """Two tensors of different shapes whose elements are the same expression."""
    first, second = x.view(1, 1).tanh(), x.tanh()
    return (first + second).exp(), first * y, second * y.sum(0)


@case((2, 3, 6), (3,), (3,))
def results_that_read_each_other(x, weight, bias):
    """One kernel stores two tensors, and reads one of them at other places to make the other."""
    return F.group_norm(x * 2, 1, weight, bias)


@case((2, 5, 7, 9))
def resizes(x):
    return F.interpolate(x, scale_factor=2.0) + 1, F.interpolate(x, size=(11, 20), mode="bilinear")


@case(inputs=_floats(lambda b, n: (b, 6, n)), axes=[(0, 2)], sizes=[(2, 49), (3, 2), (2, 1100)])
def softmaxes(x):
    return (x * 3 + x[:, :1]).softmax(-1), x.log_softmax(1), x.softmax(0)


@case((5, 300), (300, 70))
def static_rows(x, y):
    weights = F.gelu(x).softmax(-1)
    return weights, weights.amax(-1), y / y.square().sum(0).sqrt(), (y / 8 + 1).prod(1), (y > 0).sum(0)


@case((3, 12, 41, 45), (12,), (12,))
def group_norms(x, weight, bias):
    last = x.view(3, 41, 45, 12).permute(0, 3, 1, 2) + 3
    return F.group_norm(x, 3, weight, bias), F.silu(F.group_norm(last, 1, weight, bias)).permute(0, 2, 3, 1) + 1


@case(inputs=_floats(lambda n: (n, 40)), axes=[(0,)], sizes=[(9,), (3,), (1100,)])
def split_reductions(x):
    return x.abs().mean(), x.var(0), x.amin(), x - x.amax(0), (x + 5).var()


@case((40000,), (2, 17000))
def long_rows(x, y):
    return x.softmax(0), (x + 2).sum(), y - y.mean(1, keepdim=True)
