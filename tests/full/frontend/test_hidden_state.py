"""What a model does that torch.export does not record is followed, or refused by name."""

import copy
import types
from collections import deque

import numpy as np
import pytest
import torch
from helpers.harness import CPU, DYNAMIC, assert_same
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


class Parts(nn.ModuleDict):
    def forward(self, x):
        return {name: part(x) for name, part in self.items()}


def part(**attributes):
    return lambda step: lambda: Part(step, **copy.deepcopy(attributes))


def loaded(module, *args, **options):
    return anychip.load(anychip.compile(module, args, targets=CPU, strict=True, **options))


@part(hidden=torch.ones(3, 4))
def attribute(self, x):
    self.hidden = torch.tanh(self.layer(x) + self.hidden)
    return self.hidden


@part(total=torch.zeros(4), unread=torch.zeros(4))
def in_place(self, x):
    self.total[1:] += x[0, 1:]
    self.unread += x[1]
    return x + self.total


@part(cell=nn.LSTMCell(4, 4), memory=None)
def none_for_zeros(self, x):
    self.memory = self.cell(x, self.memory)
    return self.memory[0]


@part(offset=5, phase=0.5)
def counters(self, x):
    start = self.offset
    self.offset += len(x)
    self.phase += 0.25
    return x * self.phase + (start + torch.arange(len(x)))[:, None]


@part(offset=0, table=torch.randn(40, 4))
def stream(self, x):
    self.offset += len(x)
    start = self.offset - len(x)
    positions = torch.arange(start, self.offset, dtype=x.dtype)[:, None]
    return x * positions + self.table[start : self.offset] + self.table.narrow(0, start, 1)


@part(buffers={"ring": torch.zeros(3, 2, 4), "cache": torch.zeros(2, 40, 4)}, turn=0, end=0)
def ring_and_cache(self, x):
    self.ring[:, self.turn] = x
    self.cache[:, self.end : self.end + 3] = x
    self.turn, self.end = (self.turn + 1) % 2, self.end + 3
    return self.ring[..., self.turn, :] + self.cache.sum((0, 1))


@part(line=[torch.zeros(3, 4), torch.ones(3, 4)])
def delay_line(self, x):
    self.line.append(x)
    return self.line.pop(0)


@part(notes={"peak": torch.zeros(4)}, box=types.SimpleNamespace(last=torch.zeros(3, 4)))
def containers(self, x):
    self.notes["peak"] = torch.maximum(self.notes["peak"], x.amax(0))
    change, self.box.last = x - self.box.last, x
    return change * self.notes["peak"]


@part(buffers={"first": torch.zeros(4), "second": torch.ones(4)})
def assigned_buffers(self, x):
    old = self.first
    self.first, self.second = self.second + x[0], self.first
    return old


@part(buffers={"mean": torch.zeros(4), "count": torch.zeros(())}, plain=torch.ones(4))
def through_data(self, x):
    old = self.mean.data
    self.mean.data = 0.5 * self.mean + x.mean(0)
    self.count.data += 1
    self.plain.data.mul_(0.5)
    self.layer.weight.data[0] *= 0.5
    return self.layer(x) + old + self.mean * self.count + self.plain


def closure():
    total = torch.zeros(4)

    def step(_, x):
        nonlocal total
        total = total + x[0]
        return x + total

    return Part(step)


def closure_over_the_module():
    module = Part(lambda self, x: (setattr(self, "last", self.read() + x), self.last)[1], last=torch.ones(3, 4))
    module.read = lambda: module.last
    return module


CARRIED = [attribute, in_place, none_for_zeros, counters, delay_line, containers, assigned_buffers, through_data]
CARRIED += [stream, ring_and_cache, closure, closure_over_the_module]


def stateful():
    torch.manual_seed(0)
    return Parts({f"part{n}": make() for n, make in enumerate(CARRIED)}).eval()


def test_state_is_carried_wherever_it_is_kept():
    module, twin, inputs = stateful(), stateful(), torch.randn(5, 3, 4)
    model = loaded(module, inputs[0])
    with torch.no_grad():
        expected = [copy.deepcopy(twin(x)) for x in inputs]
        for x, wanted in zip(inputs, expected, strict=True):
            assert_same(model(x), wanted)
        model.reset()
        assert_same(model(inputs[0]), expected[0])
        assert_same(module(inputs[0]), expected[0])  # the compile has left it as it was


@part(length=0, table=None)
def rotary_cache(self, x):
    if self.table is None:
        self.table = torch.arange(64.0)[:, None].cos()
    self.length = x.shape[0]
    return x * self.table[: x.shape[0]]


@part(calls=0, log=[], statistics={"rows": 0})
def notes(self, x):
    self.calls += 1
    self.statistics["rows"] += x.shape[0]
    self.attention = (x @ x.T).softmax(-1)
    self.log.append(self.attention)
    return self.attention @ x


@part(features=[])
def scratch_list(self, x):
    self.features.clear()
    self.features.append(self.layer(x))
    return self.features[-1] * len(self.features)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_caches_and_notes_are_no_state():
    seen = []
    module = Parts({"a": rotary_cache(), "b": notes(), "c": scratch_list(), "d": nn.utils.weight_norm(nn.Linear(4, 4))})
    module["c"].register_forward_hook(lambda _, args, result: seen.append(result))
    artifact = anychip.compile(module, (torch.randn(3, 4),), None, ({0: DYNAMIC},), CPU, strict=True)
    assert not artifact.main.signature.state
    assert module["b"].calls == 0 and all(type(each) is torch.Tensor for each in seen)
    model = anychip.load(artifact)
    for x in (torch.randn(9, 4), torch.randn(2, 4)):
        assert_same(model(x), {name: y.detach() for name, y in module(x).items()})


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


def test_a_stream_takes_chunks_of_any_length_until_its_table_ends():
    def step(self, x):
        self.offset += x.shape[0]
        return x + self.table[self.offset - x.shape[0] : self.offset]

    module = Part(step, offset=0, table=torch.randn(40, 4))
    model = loaded(module, torch.randn(3, 4), dynamic_shapes=({0: DYNAMIC},))
    for length in (7, 1, 30):
        assert_same(model(x := torch.randn(length, 4)), module(x))
    with pytest.raises(anychip.InputError, match="index < 40"):
        model(torch.randn(5, 4))


def test_state_cannot_follow_a_dynamic_size():
    with pytest.raises(anychip.CompileError, match="state in memory"):
        loaded(none_for_zeros(), torch.randn(3, 4), dynamic_shapes=({0: DYNAMIC},))


class Adapted(nn.Linear):
    """As loralib's layers do, it merges its adapter for inference."""

    def __init__(self):
        super().__init__(4, 4)
        self.change, self.head = nn.Parameter(torch.randn(4, 4)), nn.Identity()

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.change if mode else self.change
        self.head = nn.Identity() if mode else nn.Softmax(-1)
        return super().train(mode)

    def forward(self, x):
        return self.head(super().forward(x))


class WithTrainingLoop(nn.Dropout):
    def train(self, data, epochs):
        raise AssertionError


def test_an_overridden_train_is_run_on_a_copy():
    layer, x = Adapted(), torch.randn(3, 4)
    weight = layer.weight.clone()
    model = loaded(nn.Sequential(WithTrainingLoop(), layer), x)
    assert layer.training and layer.weight.equal(weight)
    assert_same(model(x), layer.eval()(x).detach())


class AlwaysDropping(nn.Dropout):
    def train(self, mode=True):
        return self


def left_on():
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval()
    module[1].train()
    return module


@pytest.mark.parametrize("make", [left_on, lambda: nn.Sequential(nn.Linear(4, 4), AlwaysDropping())])
def test_a_dropout_that_is_left_on_is_refused(make):
    with pytest.raises(anychip.CompileError, match="random numbers in 1"):
        loaded(make(), torch.randn(3, 4))


def test_a_batch_norm_that_is_left_on_is_followed():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(8, 4)
    module[1].train()
    assert_same(loaded(module, x)(x), module(x).detach())
