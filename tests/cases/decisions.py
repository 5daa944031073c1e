"""Branches, loops, and shapes that depend on values. Some inputs select nothing, some one row, and some all."""

import torch
import torch.nn.functional as F
from helpers.harness import Lambda, dynamic
from torch import nn, randn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

from cases.operators import Case

WIDTH = 32


def _rows(*signs):
    """Rows whose first elements have these signs, and are far from 0. Their second ones are whole numbers."""
    x = randn(len(signs), WIDTH)
    x[:, 0], x[:, 1] = torch.tensor(signs) * (1 + torch.arange(len(signs)) % 3), torch.arange(len(signs)) * 5 % 4
    return (x,)


def _case(function, **parts):
    first, *others = (_rows(*signs) for signs in ([1, -1, 1, 1, -1, 1], [-1] * 5, [-1, 1, -1], [1] * 40, [1]))
    return Case(Lambda(function, **parts), first, dynamic((0,)), others)


def branches():
    """The sides give different sizes, and one holds a constant and another branch."""

    def run(x, linear):
        def inner(x):
            y = linear(x).relu() + torch.tensor([1.0, 2.0] * (WIDTH // 2), dtype=x.dtype)
            return torch.cond(x[:, 0].min() > 0, torch.sin, torch.cos, (y,))

        return torch.cond(x[0, 0] > 0, inner, lambda x: torch.cat([x, x * 2]), (x,))

    return _case(run, linear=nn.Linear(WIDTH, WIDTH))


def loops():
    """One counts in Python and indexes by that, and one has a branch and ends by a value, perhaps at once."""

    def run(x, linear):
        def add_row(i, total):
            return i + 1, linear(total).tanh() + x[i]

        def shrink(i, left, y):
            return i + 1, left - 1, torch.cond(i % 2 == 0, lambda y: y * 0.5, lambda y: y + 1, (y,))

        _, total = torch.while_loop(lambda i, _: i < x.shape[0], add_row, (0, x[0].clone()))
        return total, torch.while_loop(lambda i, left, y: left > 0, shrink, (torch.tensor(0), x[:, 0].amax() * 2, x))

    return _case(run, linear=nn.Linear(WIDTH, WIDTH))


def scans():
    def run(x, linear):
        def step(state, row):
            _, sums = scan(lambda total, item: (total + item, total * 2), row[0].clone(), row[:3])
            return (state * 0.5 + linear(row)).tanh(), (state * 2, sums)

        return scan(step, x[0].clone(), x), map_rows(lambda row: row.softmax(0) + linear.bias, x)

    return _case(run, linear=nn.Linear(WIDTH, WIDTH))


def selections():
    def run(x, linear):
        kept = x[x[:, 0] > 0]
        layers = linear(kept).softmax(-1), F.layer_norm(kept, (WIDTH,)), kept @ kept.T
        moved = torch.cat([kept, x]), kept[:2], kept.sum(0), kept[:, 0].sort().values
        return kept, (x[:, :2] > 1).nonzero(), x.masked_select(x[:, :1] > 1), layers, moved

    return _case(run, linear=nn.Linear(WIDTH, WIDTH))


def masked_writes():
    def run(x, linear):
        mask, y, z = x[:, 0] > 0, x.clone(), x.clone()
        y[mask] = linear(x[mask])
        z[mask, 3], z[mask, 4] = 1.0, x[mask, 5]
        return y, z

    return _case(run, linear=nn.Linear(WIDTH, WIDTH))


def counts():
    def run(x):
        ids = x[:, 1].int()
        distinct = (
            ids.unique(return_inverse=True, return_counts=True),
            (ids // 2).unique_consecutive(return_counts=True),
        )
        return distinct, ids.bincount(), ids.bincount(x[:, 2].float(), 6), x.repeat_interleave(ids.long(), 0)

    return _case(run)


def numbers_as_sizes():
    def run(x):
        count = x[:, 0].amax().clamp(min=0).long().item()
        return torch.arange(count) * 2, x[:count], x.new_ones(count, count).cumsum(0), x[count:].sum(0)

    return _case(run)


def fixed_bounds():
    """The example is shorter than one bound and longer than the other."""

    def run(x):
        y = x.clone()
        y[:10] = 0
        return x[:10].softmax(0), x[-10:].T.flatten(), x[3:] * 2, x[:-3], y

    return _case(run)


CASES = {
    case.__name__: case
    for case in (branches, loops, scans, selections, masked_writes, counts, numbers_as_sizes, fixed_bounds)
}
