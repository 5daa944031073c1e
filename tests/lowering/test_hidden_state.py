"""State that cannot be carried from call to call is refused by name."""

import copy
from collections import deque

import numpy as np
import pytest
import torch
from helpers.harness import CPU, DYNAMIC, without_code
from torch import nn

import anychip


class Part(nn.Module):
    """`step(self, x)` as a module."""

    def __init__(self, step, buffers=None, **attributes):
        super().__init__()
        self.step, self.layer = step, nn.Linear(4, 4)
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def part(**attributes):
    return lambda step: lambda: Part(step, **copy.deepcopy(attributes))


def loaded(module, *args, **options):
    return anychip.load(anychip.compile(module, args, targets=CPU, strict=True, **options))


@part(cell=nn.LSTMCell(4, 4), memory=None)
def none_for_zeros(self, x):
    self.memory = self.cell(x, self.memory)
    return self.memory[0]


@part(offset=0, table=torch.randn(100, 4))
def sliced_by_counter(self, x):
    self.offset += len(x)
    return x + self.table[: self.offset].sum(0)


@part(calls=0)
def late_threshold(self, x):
    self.calls += 1
    return x * 2 if self.calls > 1000 else x


@part(history=[])
def growing_list(self, x):
    self.history.append(x)
    return torch.stack(self.history).mean(0)


@part(recent=deque(maxlen=50))
def late_read(self, x):
    self.recent.append(x)
    return self.recent[0] if len(self.recent) == 50 else x


@part(buffers={"keys": torch.zeros(1, 4)})
def growing_buffer(self, x):
    self.keys = torch.cat([self.keys, x])
    return self.keys.sum(0)


@part(average=None)
def starts_as_the_input(self, x):
    self.average = x if self.average is None else 0.9 * self.average + 0.1 * x
    return self.average


@part(started=False)
def first_call_flag(self, x):
    started, self.started = self.started, True
    return x * 2 if started else x


@part(clock=np.zeros(1))
def numpy_counter(self, x):
    self.clock += 1
    return x * float(self.clock[0] > 1000)


@part(buffers={"kept": torch.zeros(4)})
def reshaped_data(self, x):
    self.kept.data = x + self.kept.sum()
    return self.kept


CALLS = 0


@part()
def global_counter(self, x):
    global CALLS
    CALLS += 1
    return x if CALLS < 1000 else -x


def view_of_a_buffer():
    module = Part(lambda self, x: (self.ring.add_(x), x * self.head)[1], {"ring": torch.zeros(3, 4)})
    module.head = module.ring[0]
    return module


def tied_buffers():
    return Part(lambda self, x: self.ring.add_(x) + self.twin, dict.fromkeys(("ring", "twin"), torch.zeros(3, 4)))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (sliced_by_counter, "0.offset"),
        (late_threshold, "0.calls"),
        (growing_list, "0.history"),
        (late_read, "0.recent"),
        (growing_buffer, "0.keys"),
        (starts_as_the_input, "0.average"),
        (first_call_flag, "0.started"),
        (numpy_counter, "0.clock"),
        (reshaped_data, "0.kept"),
        (global_counter, "CALLS"),
        (view_of_a_buffer, "0.head"),
        (tied_buffers, "0.twin"),
    ],
)
def test_state_that_cannot_be_carried_is_named(make, name):
    with pytest.raises(anychip.CompileError, match=name):
        loaded(nn.Sequential(make()), torch.zeros(3, 4))
    assert CALLS == 0


def test_state_cannot_follow_a_dynamic_size():
    with pytest.raises(anychip.CompileError, match="state in memory"):
        loaded(none_for_zeros(), torch.randn(3, 4), dynamic_shapes=({0: DYNAMIC},))


@pytest.mark.parametrize("source", [lambda x: x > 0, lambda x: (x * 9).long(), lambda x: x[0], lambda x: x[:1].half()])
def test_a_copy_into_a_buffer_keeps_its_type_and_shape(source):
    class Keeps(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(3, 4))

        def forward(self, x):
            return self.last.copy_(source(x)), self.last + self.last

    outputs = without_code(Keeps(), (torch.randn(3, 4),)).main.signature.outputs
    assert [(spec.dtype, spec.shape) for spec in outputs] == [("f32", (3, 4))] * 2
