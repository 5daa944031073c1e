"""Writes into a tensor that is also read, in the form of `cases.operators`, so that any target can run them.

Each write has an input of its own. A tensor that several shared would be copied for that reason alone.
"""

import torch
import torch.nn.functional as F
from helpers.harness import Lambda, dynamic
from torch import nn, randn

from cases.operators import Case

CASES = {}


def _written(index, source):
    def write(y):
        y[index] = source(y).clone()
        return y

    return write


def _swap_rows(y):
    first = y[0].clone()
    y[0] = y[-1]
    y[-1] = first
    return y


def _recurrence(y):
    for step in range(1, 3):
        y[step] = y[step - 1].flip(0) + y[step]
        y[:, step] = y[:, step - 1] * 2
    return y


def _read_after_the_write(y):
    old, row = y.clone(), y[1].clone()
    y[1] = y[0].cos()
    return y, old.sum(0), row * y[1].sum()


def _reversal(y):
    return torch.arange(y.shape[0] - 1, -1, -1)


_ALL, _LATER, _EARLIER = slice(None), slice(1, None), slice(None, -1)
SHIFTS = [
    _written((_ALL, _LATER), lambda y: y[:, :-1]),
    _written((_ALL, _EARLIER), lambda y: y[:, 1:]),
    _written(_LATER, lambda y: y[:-1]),
    _written(_EARLIER, lambda y: y[1:]),
    _written((_LATER, _LATER), lambda y: y[:-1, :-1]),
    _written(_LATER, lambda y: y[:-1] * 2),
    _written((_ALL, _LATER), lambda y: y[:, 1:] + y[:, :-1]),
    _written((_ALL, slice(None, None, 2)), lambda y: y[:, : (y.shape[1] + 1) // 2]),
    _written((_ALL, 1), lambda y: y[:, 0]),
]
REARRANGEMENTS = [
    _written(_LATER, lambda y: y.flip(0, 1)[1:]),
    _written(_LATER, lambda y: y.roll(2, 1)[:-1]),
    _written((slice(3), slice(3)), lambda y: y[:3, :3].T),
    _written((_ALL, _LATER), lambda y: torch.cat([y[:, -1:], y[:, :-2]], 1)),
    _written(_LATER, lambda y: F.pad(y[:-1, :-1], (1, 0))),
    _written(_LATER, lambda y: y[:-1].cumsum(1)),
    _swap_rows,
    _recurrence,
    _read_after_the_write,
]
SCATTERS = [
    lambda y: y.index_put([_reversal(y)], y),
    lambda y: y.index_add(0, _reversal(y), y),
    lambda y: y.index_copy(0, torch.arange(1, y.shape[0]), y[:-1]),
    lambda y: y.scatter(0, _reversal(y)[:, None].expand(y.shape), y),
    lambda y: y.scatter_reduce(0, _reversal(y)[:, None].expand(y.shape), y * 2, "amax"),
    lambda y: y.flatten().index_put([torch.arange(1, y.numel())], y.flatten()[:-1]),
]


def _register(name, writes, made, sizes):
    """`made` gives the tensor that is written from an input."""

    def function(*inputs):
        return [write(made(x)) for write, x in zip(writes, inputs, strict=True)]

    def build():
        torch.manual_seed(0)
        first, *others = (tuple(randn(size) for _ in writes) for size in sizes)
        return Case(Lambda(function), first, dynamic(*[(0, 1)] * len(writes)) if others else None, tuple(others))

    CASES[name] = build


for _name, _writes in {"shifts": SHIFTS, "rearrangements": REARRANGEMENTS, "scatters": SCATTERS}.items():
    _register(f"{_name}_of_an_input", _writes, torch.clone, [(70, 300)])
    _register(f"{_name}_of_a_result", _writes, lambda x: x.flip(1), [(70, 300)])
    _register(f"dynamic_{_name}", _writes, lambda x: x * 2, [(5, 7), (70, 300), (4, 4)])


def _case(module, make, calls=4):
    def build():
        torch.manual_seed(0)
        made = module()
        first, *others = (make() for _ in range(calls))
        return Case(made, first, None, tuple(others))

    return build


def _equal_targets(x, index):
    """Tensors that start with the same values, and that a compiler therefore takes for one."""
    results = []
    for start in (lambda: torch.zeros(9), lambda: torch.full((9,), 2**40 + 7), lambda: torch.arange(9.0)):
        first, second, third, fourth = (start() for _ in range(4))
        values = (x * 9).to(first.dtype)
        first[index] = values[0]
        second[index.flip(0)] = values[1]
        third[1:5] = values[0]
        fourth[3:7] = values[1]
        results += [first, second, third, fourth, start()]
    return results, F.pad(x, (1, 2)), F.pad(x * 2, (2, 1)), F.pad(index, (1, 2), value=5), F.pad(index, (2, 1), value=5)


def _scatters_into_parts(a, b, c, d, e, rows, index):
    a[0, index] = rows
    b[1:, 1:].index_add_(1, index, rows[None])
    c[1].T[index % 4, index] = rows[:, 0]
    padded, joined = d * 2, e.clone()
    padded[index % 2, index] += 1
    joined[:, index] = rows
    return a.sum((0, 1)), F.pad(padded, (2, 0)), torch.cat([joined, d], 1), F.pad(e.cumsum(1), (0, 0, 1, 0))


def _parts():
    return *(randn(2, 40, 4) for _ in range(5)), randn(3, 4), torch.randperm(39)[:3]


def _scatters_of_own_rows(a, b, c, d, e, index):
    """The values are a slice of the target, or all of it, behind ops that the compiler folds or merges."""
    a[index] = a[:3].clone()
    b.index_add_(0, index, b[1:4].clone())
    c[index] = c[:3] * 1
    merged = (d * 2).index_put([index], (d * 2)[:3])
    whole = e.half().index_add(1, index % 3, e.half()[:, :3])
    return a.roll(1, 2), F.pad(b, (0, 0, 0, 1)), c.argmin(2), merged.flip(2), whole[None].expand(2, *e.shape) * 2


def _own_rows(width):
    return *(randn(6, 3, width) for _ in range(4)), torch.randint(9, (6, 3, width)).float(), torch.tensor([5, 0, 1])


def _mutated_inputs(a, b, c, d):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    before = c.clone()
    c[:, 1:] = before[:, :-1]
    d[1:] = d[:-1] + a[1:]
    return old, before, d * 2


class Histories(nn.Module):
    """Buffers that shift, and buffers that take the value of another, of a weight or of an input, and are written."""

    def __init__(self):
        super().__init__()
        for name in ("columns", "rows", "left", "right", "twin", "other_twin", "restarted", "last"):
            self.register_buffer(name, torch.zeros(8, 400))
        self.start = nn.Parameter(randn(8, 400))

    def forward(self, x):
        self.columns[:, 1:] = self.columns[:, :-1].clone()
        self.columns[:, 0] = x[:, 0]
        self.rows[:-1] = self.rows[1:].clone()
        self.rows[-1] = x[0]
        self.left[0], self.twin[1], self.restarted[2], self.last[3] = x[0], x[1], x[2], x[3]
        seen = [buffer * 1 for buffer in self.buffers()]
        left = self.left.clone()
        self.left.copy_(self.right)
        self.right.copy_(left)
        self.twin.copy_(x * 2)
        self.other_twin.copy_(self.twin)
        self.restarted.copy_(self.start)
        self.last.copy_(x)
        return seen, self.start + x


CASES["equal_targets"] = _case(lambda: Lambda(_equal_targets), lambda: (randn(2, 4), torch.randperm(9)[:4]))
CASES["mutated_inputs"] = _case(lambda: Lambda(_mutated_inputs), lambda: tuple(randn(8, 400) for _ in range(4)))
CASES["scatters_into_parts"] = _case(lambda: Lambda(_scatters_into_parts), _parts)
CASES["scatters_of_own_rows"] = _case(lambda: Lambda(_scatters_of_own_rows), lambda: _own_rows(40), calls=2)
CASES["dynamic_scatters_of_own_rows"] = lambda: Case(
    Lambda(_scatters_of_own_rows), _own_rows(5), dynamic(*[(2,)] * 5, ()), (_own_rows(300),)
)
CASES["histories"] = _case(Histories, lambda: (randn(8, 400),))
