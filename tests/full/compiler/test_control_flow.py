"""A program with a branch, a loop and a called function gets our kernels in each, and agrees with PyTorch."""

import pytest
import torch
from cases import control_flow
from helpers.harness import CPU, assert_same
from helpers.program_judge import assemble

import anychip
from anychip.lowering import pipeline


@pytest.mark.parametrize("target", [CPU, "vulkan"])
def test_each_side_and_any_number_of_turns(target, request):
    if target == "vulkan":
        request.getfixturevalue("vulkan")
    weights = {place: torch.randn(128, 128) / 11 for place in control_flow.PLACES}
    program = pipeline.optimise(control_flow.program(), pipeline.SHARED)
    artifact = assemble(program, {name: weight.numpy() for name, weight in weights.items()}, target)
    (module,) = artifact.main.modules
    taken = {(site.module, site.op) for site in module.sites if site.kernel}
    ops = ("linear", "attention", "norm") if target == CPU else ("linear", "attention")
    assert taken >= {(place, op) for place in control_flow.PLACES for op in ops}
    with anychip.load(artifact, target.partition(":")[0], check=False) as model:
        for count, rows, other_rows in [(0, 5, 9), (1, 40, 3), (4, 17, 17), (2, 1, 70)]:
            x, y = torch.randn(1, 1, rows, 128), torch.randn(1, 1, other_rows, 128)
            inputs = x, y, torch.randn(128, 128), torch.tensor([count])
            expected = control_flow.eager(weights, *inputs)
            assert_same(model(*inputs), expected)
