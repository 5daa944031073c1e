"""A program with a branch, a loop and a called function gets our kernels in each, and agrees with PyTorch."""

import pytest
from cases import control_flow
from helpers.harness import CPU

import anychip


@pytest.mark.parametrize("target", [CPU, "vulkan"])
def test_each_side_and_any_number_of_turns(target, request):
    if target == "vulkan":
        request.getfixturevalue("vulkan")
    artifact = control_flow.build(weights := control_flow.weights(), target)
    (module,) = artifact.main.modules
    taken = {(site.module, site.op) for site in module.sites if site.kernel}
    ops = ("linear", "attention", "norm") if target == CPU else ("linear", "attention")
    assert taken >= {(place, op) for place in control_flow.PLACES for op in ops}
    with anychip.load(artifact, target.partition(":")[0], check=False) as model:
        control_flow.assert_agrees(model, weights)
