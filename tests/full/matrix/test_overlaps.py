"""Reads and writes that overlap are right on the CPU and on Vulkan, and writes that overlap nothing stay in place."""

import pytest
import torch
from cases import language_models
from cases.overlaps import CASES
from helpers.harness import CPU, Lambda, assert_agrees

import anychip
from anychip.lowering.iree import aliasing

pytestmark = pytest.mark.usefixtures("vulkan")


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]()
    assert_agrees(case.module, case.args, None, case.dynamic_shapes, case.other_args, (CPU, "vulkan"))


@pytest.fixture
def copies(monkeypatch):
    """How many each module needed."""
    counts, separate = [], aliasing.separate_writes

    def counted(*args):
        counts.append(separate(*args))
        return counts[-1]

    monkeypatch.setattr(aliasing, "separate_writes", counted)
    return counts


def test_a_write_that_overlaps_nothing_is_not_copied(copies):
    def fill(x, index):
        y = x.flip(0)
        y[1:3] = x[:2].exp()
        y[index] = x[:2] * 2
        return torch.cat([y, x.cos()])

    assert_agrees(Lambda(fill), (torch.randn(8, 40), torch.tensor([5, 0])))
    assert copies == [0]


def test_a_language_model_and_its_kv_cache_are_not_copied(copies):
    anychip.compile(language_models.build("llama", num_hidden_layers=1), targets=CPU)
    assert copies == [0, 0]
