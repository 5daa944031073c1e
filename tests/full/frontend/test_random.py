"""Random ops: the same draws on every device for a seed, and the right distributions."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.harness import CPU, Lambda, assert_same, dynamic
from torch import nn
from torch._higher_order_ops import scan

import anychip
from anychip.core.philox import philox

COUNT = 20_000
WEIGHTS = [0.1, 0.0, 0.6, 0.3]
# Each draws as many numbers as `x`, which is all ones, has. Then come their mean and their variance.
SAMPLES = {
    "rand": (torch.rand_like, 1 / 2, 1 / 12),
    "normal": (lambda x: torch.distributions.Normal(x, x * 2).sample(), 1, 4),
    "uniform": (lambda x: torch.empty_like(x).uniform_(-1, 2), 1 / 2, 3 / 4),
    "randint": (lambda x: torch.randint(2, 9, x.shape), 5, 4),
    "exponential": (lambda x: torch.empty_like(x).exponential_(2), 1 / 2, 1 / 4),
    "dropout": (lambda x: F.dropout(x, 0.2, True), 1, 1 / 4),
    "bernoulli": (lambda x: torch.bernoulli(x * 0.3), 0.3, 0.21),
    "multinomial": (lambda x: torch.multinomial(x[:, None] * torch.tensor(WEIGHTS), 1), 2.1, 0.69),
    "with replacement": (lambda x: torch.multinomial(x[:, None] * torch.tensor(WEIGHTS), 2, True), 2.1, 0.69),
}


def draw(x):
    def step(total, item):
        more = torch.cond(item > 0, lambda: torch.rand(2), lambda: torch.zeros(2), ())
        return total + more, torch.randn(2)

    stepped = scan(step, torch.zeros(2), torch.tensor([1.0, -1, 1]) * x[0])
    return {name: sample(x) for name, (sample, *_) in SAMPLES.items()} | {"order": torch.randperm(9), "loop": stepped}


@pytest.fixture(scope="module")
def artifact():
    return anychip.compile(Lambda(draw), (torch.ones(7),), None, dynamic((0,)), (CPU, "vulkan"), strict=True)


def test_the_generator_gives_the_published_words():
    """The known answers of Random123, by its authors."""
    zeros, ones = np.zeros(1, np.int64), np.full(1, -1)
    assert np.ravel(philox(zeros, zeros, zeros)).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert np.ravel(philox(ones, ones, ones)).tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


def test_distributions(artifact):
    found = anychip.load(artifact, "cpu", seed=1)(torch.ones(COUNT))
    for name, (_, mean, variance) in SAMPLES.items():
        values = found[name].double()
        assert abs(values.mean() - mean) < 4 * math.sqrt(variance / COUNT), name
        assert values.var() == pytest.approx(variance, rel=0.08), name
    assert 1 not in found["multinomial"] and 1 not in found["with replacement"]
    assert torch.stack([found["rand"], found["uniform"]]).corrcoef()[0, 1].abs() < 4 / math.sqrt(COUNT)
    assert found["order"].sort().values.tolist() == list(range(9)) and len(found["loop"][1].unique()) == 6


def test_a_seed_gives_the_same_draws_everywhere(artifact, vulkan):
    x, (cpu, gpu) = torch.ones(50), (anychip.load(artifact, device, seed=2**64 - 1) for device in ("cpu", "vulkan"))
    first, second = cpu(x), cpu(x)
    assert_same([gpu(x), gpu(x)], [first, second])
    assert not torch.equal(first["rand"], second["rand"])
    cpu.reset()
    assert_same(cpu(x), first)
    cpu.load_state_dict(gpu.state_dict())
    assert_same(cpu(x), gpu(x))


def test_without_a_seed_each_load_has_its_own(artifact):
    assert not torch.equal(*(anychip.load(artifact, "cpu")(torch.ones(9))["rand"] for _ in range(2)))


@pytest.mark.parametrize("seed", [-1, 2**64, 0.5, "1"])
def test_a_bad_seed_is_refused(artifact, seed):
    with pytest.raises(anychip.InputError, match="seed must be a whole number"):
        anychip.load(artifact, "cpu", seed=seed)


def test_parameters_that_pytorch_refuses_are_errors(artifact):
    with pytest.raises(anychip.InputError):
        anychip.load(artifact, "cpu")(-torch.ones(5))


def test_methods_share_the_generator():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand(2)

        def other(self, x):
            return x + torch.rand(2)

    x = torch.zeros(2)
    model = anychip.load(anychip.compile(Noisy(), (x,), methods={"other": (x,)}, targets=CPU), seed=3)
    both = model(x), model(x)
    model.reset()
    assert_same((model.other(x), model(x)), both)


class AlwaysDropping(nn.Dropout):
    def train(self, mode=True):
        return self


@pytest.mark.parametrize("kind", [nn.Dropout, AlwaysDropping])
def test_a_dropout_that_is_left_on_drops(kind):
    module = nn.Sequential(nn.ReLU(), kind()).eval()
    module[1].train()
    found = anychip.load(anychip.compile(module, (torch.rand(1000),), targets=CPU), seed=0)(torch.ones(1000))
    assert found.unique().tolist() == [0, 2] and found.mean() == pytest.approx(1, abs=0.1)
