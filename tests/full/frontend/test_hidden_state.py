"""What a model does that torch.export does not record is followed, or refused by name."""

import copy
import types

import pytest
import torch
from helpers.harness import CPU, DYNAMIC, assert_same
from lowering.test_hidden_state import Part, loaded, none_for_zeros, part
from torch import nn

import anychip


class Parts(nn.ModuleDict):
    def forward(self, x):
        return {name: part(x) for name, part in self.items()}


@part(hidden=torch.ones(3, 4))
def attribute(self, x):
    self.hidden = torch.tanh(self.layer(x) + self.hidden)
    return self.hidden


@part(total=torch.zeros(4), unread=torch.zeros(4))
def in_place(self, x):
    self.total[1:] += x[0, 1:]
    self.unread += x[1]
    return x + self.total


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


def test_a_batch_norm_that_is_left_on_is_followed():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(8, 4)
    module[1].train()
    assert_same(loaded(module, x)(x), module(x).detach())
