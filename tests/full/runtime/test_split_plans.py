"""A launch plan is split where the host decides, and each part is replayed."""

import json
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.fake_cuda import in_a_process, watch, with_driver
from helpers.harness import CPU, Lambda, assert_agrees, assert_same, dynamic
from torch import nn, randn
from torch._higher_order_ops import scan

import anychip
from anychip.artifact import plan_section
from anychip.profiling import profile
from anychip.runtime import buffer_growth
from anychip.targets.vulkan import graphs


def halved(x, linear):
    """It branches, loops for as long as the values say, and then selects."""
    y = torch.cond(x[0, 0] > 0, lambda x: linear(x).abs() + 1, lambda x: x.cos() + 2, (x,))
    turns, y = torch.while_loop(lambda i, y: y.amax() > 0.3, lambda i, y: (i + 1, y * 0.5), (torch.tensor(0), y))
    return y[x[:, 1] > 0] * 2, turns


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return Lambda(halved, linear=nn.Linear(8, 8)).requires_grad_(False)


@pytest.fixture(scope="module")
def artifact(module):
    return anychip.compile(module, (randn(5, 8),), None, dynamic((0,)), ["vulkan", "cuda:sm_90"], strict=True)


def test_equal_calls_record_nothing_more(module, artifact, vulkan, monkeypatch):
    model, recorded, record = anychip.load(artifact, "vulkan"), [], graphs.Graph._record
    monkeypatch.setattr(graphs.Graph, "_record", lambda *args: recorded.append(1) or record(*args))
    calls = [randn(40, 8) * scale for scale in (1, -1, 30, 1000)]
    for _ in range(3):
        before = len(recorded)
        for x in calls:
            assert_same(model(x), module(x))
    assert 0 < before == len(recorded)


def test_a_profile_has_every_turn(artifact, vulkan):
    model, launches = anychip.load(artifact, "vulkan"), []
    for angle in (-np.pi, -1.5 * np.pi, -2 * np.pi):  # two, three and four turns
        found = profile(model, {"inputs_0": np.full((3, 8), angle, np.float32)}, 0.01)
        launches.append(sum(line.calls for line in found.by_kernel))
    assert launches[2] - launches[1] == launches[1] - launches[0] > 0


def test_a_long_loop_needs_no_more_memory_than_a_short_one(vulkan):
    def run(x, n):
        return torch.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y.roll(1) + 1), (torch.tensor(0), x))[1]

    model = anychip.load(anychip.compile(Lambda(run), (randn(4096), torch.tensor(3)), targets="vulkan"))
    sizes = []
    for turns in (4, 700):
        assert_same(model(x := randn(4096).round(), torch.tensor(turns)), x.roll(turns) + turns)
        sizes.append(model._executor.runner.parts.pool.size)
    assert sizes[0] == sizes[1]


def test_a_large_call_does_not_keep_its_memory(module, artifact, vulkan, monkeypatch):
    monkeypatch.setattr(buffer_growth, "KEPT", 1 << 16)
    model, sizes = anychip.load(artifact, "vulkan"), []
    for rows in (20_000, 5, 5, 20_000):
        assert_same(model(x := randn(rows, 8)), module(x))
        sizes.append(model._executor.runner.parts.pool.size)
    assert sizes[2] < 1 << 16 < sizes[0]


def test_state_that_a_branch_passes_on_is_swapped(vulkan):
    class Swapping(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.ones(3))

        def forward(self, x):
            pair = self.a, self.b
            a, b = torch.cond(x[0] > 0, lambda a, b: (b.clone(), a.clone()), lambda a, b: (a + x, b.clone()), pair)
            self.a.copy_(a)
            self.b.copy_(b)
            return a - b

    model, eager = anychip.load(anychip.compile(Swapping(), randn(3), targets="vulkan", strict=True)), Swapping()
    for sign in (1, 1, -1, 1, -1, -1, 1):
        assert_same(model(x := randn(3).abs() * sign), eager(x))


def test_a_stop_is_the_callers_error_and_the_next_call_works(vulkan):
    def first_zero(x):
        return torch.while_loop(lambda i: x.index_select(0, i[None])[0] != 0, lambda i: (i + 1,), (torch.tensor(0),))

    model = anychip.load(anychip.compile(Lambda(first_zero), torch.tensor([3, 1, 0, 2]), targets="vulkan"))
    with pytest.raises(anychip.InputError, match="outside 0 <= index < 4"):
        model(torch.ones(4, dtype=torch.long))
    assert model(torch.tensor([1, 0, 1, 1]))[0] == 1


def test_floats_and_negative_numbers_reach_the_host(vulkan):
    module = Lambda(lambda x, scale, n: torch.cond(scale.item() > 1, torch.sin, torch.cos, (x + n.item() // 2,)))
    calls = [
        (randn(4), torch.tensor(scale), torch.tensor(n, dtype=torch.int32)) for scale, n in [(1.5, 3), (-7.25, -9)]
    ]
    artifact = assert_agrees(module, calls[0], other_args=calls[1:], targets=["vulkan"])
    assert not artifact.main.module("vulkan").no_plan


def test_a_bool_reaches_the_host(vulkan):
    module = Lambda(lambda x, flag: (x + 1, torch.tensor(flag.item())))
    first, *others = [(randn(4), torch.tensor(flag)) for flag in (True, False)]
    artifact = assert_agrees(module, first, other_args=others, targets=["vulkan"])
    assert not artifact.main.module("vulkan").no_plan


@pytest.mark.parametrize(
    "product", [lambda x: x @ x.T, lambda x: F.linear(x, x, x[:, 0]), lambda x: x[:, 0].addmm(x, x.T)]
)
def test_a_product_with_a_matrix_of_dynamic_size_has_a_kernel(product):
    artifact = anychip.compile(Lambda(product), (randn(5, 8),), None, dynamic((0,)), [CPU, "cuda:sm_90"])
    assert_same(anychip.load(artifact)(x := randn(70, 8)), product(x))
    assert all(site.kernel for each in artifact.main.modules for site in each.sites)
    assert plan_section.describe(artifact, artifact.main, artifact.main.module("cuda:sm_90"))[0]


def test_a_replay_on_cuda_launches_what_iree_does(tmp_path):
    def run(x, linear):
        return scan(lambda state, row: ((state + linear(row)).tanh(), state * 2), x[0].clone(), x)

    module = Lambda(run, linear=nn.Linear(8, 8))
    anychip.compile(module, (randn(5, 8),), None, dynamic((0,)), "cuda:sm_90").save(tmp_path / "scan.anychip")
    by_iree, one_by_one, _, as_graphs = json.loads(in_a_process(with_driver(tmp_path), __file__))
    assert [launch[:-1] for launch in by_iree] == [launch[:-1] for launch in one_by_one] and len(by_iree) > 7
    assert not one_by_one[0][-1]
    assert as_graphs == [[*launch[:-1], True] for launch in by_iree]


def launches() -> list:
    model = anychip.load("scan.anychip", "cuda", check=False)
    seen, calls = watch(model.artifact), []
    for _ in range(4):
        seen.clear()
        model(np.zeros((7, 8), np.float32))
        calls.append([(each.kernel, each.shape, each.constants, each.replayed) for each in seen])
    return calls


if __name__ == "__main__":
    json.dump(launches(), sys.stdout)
