"""State that the first two calls on the example do not show."""

from argparse import Namespace
from collections import deque
from itertools import count

import pytest
import torch
from helpers.harness import CPU, assert_same
from torch import nn

import anychip


class Delays(nn.Module):
    def __init__(self):
        super().__init__()
        self.queue = deque(torch.zeros(4) for _ in range(5))
        self.repeated, self.unfilled = [torch.zeros(4)] * 4, [None] * 4
        self.register_buffer("line", torch.zeros(4, 4))
        self.oldest = torch.zeros(4)

    def forward(self, x):
        self.queue.append(x.clone())
        repeated, *self.repeated = *self.repeated, x * 2
        unfilled, *self.unfilled = *self.unfilled, x * 3
        oldest, self.oldest = self.oldest, self.line[0].clone()
        self.line.copy_(torch.cat([self.line[1:], x[None]]))
        return self.queue.popleft() + x, repeated + x, x * 1 if unfilled is None else x + unfilled, oldest + x


def peak(self, x):
    self.kept = x.clone() if self.kept is None else torch.maximum(x, self.kept)
    return self.kept


def clamped_sum(self, x):
    self.kept = x.clone() if self.kept is None else (x + self.kept).clamp(-20, 20)
    return self.kept


def namespace(self, x):
    self.kept.steps += 1
    return x * (1 if self.kept.steps < 50 else 2)


def iterator(self, x):
    return x * (1 if next(self.kept) < 50 else 2)


def growing_dict(self, x):
    self.kept[len(self.kept)] = x
    return x * (1 if len(self.kept) < 50 else 2)


def dict_of_notes(self, x):
    self.kept[object()] = x
    return x * 2


def keeping(step, kept):
    module = type("Keeper", (nn.Module,), {"forward": step})()
    module.kept = kept
    return module


def test_a_delay_line_is_carried_to_its_end():
    model, eager = anychip.load(anychip.compile(Delays(), (torch.randn(4),), targets=CPU, strict=True)), Delays()
    for x in torch.randn(8, 4):
        assert_same(model(x), eager(x))


@pytest.mark.parametrize(
    ("step", "kept"),
    [(peak, None), (clamped_sum, None), (namespace, Namespace(steps=0)), (iterator, count()), (growing_dict, {})],
)
def test_what_only_other_inputs_or_late_calls_show_is_refused(step, kept):
    with pytest.raises(anychip.CompileError, match="keeps state in kept"):
        anychip.compile(keeping(step, kept), (torch.rand(4),), targets=CPU)


def test_a_growing_dict_that_nothing_reads_is_no_state():
    artifact = anychip.compile(keeping(dict_of_notes, {}), (torch.rand(4),), targets=CPU, strict=True)
    assert not artifact.main.signature.state
