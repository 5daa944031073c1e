"""Each family is right on the CPU and on Vulkan at several sizes, and compiles for CUDA and ROCm."""

import pytest
import torch
from cases import families
from helpers.harness import CPU, assert_same, assert_simulates

import anychip

pytestmark = pytest.mark.usefixtures("vulkan")


@pytest.mark.parametrize("name", families.NAMES)
def test_family(name):
    family = families.build(name)
    targets = [CPU, "vulkan", "cuda:sm_90", "rocm:gfx942"]
    artifact = anychip.compile(
        family.module, None, family.example or None, family.dynamic_shapes, targets, generate=False
    )
    assert [module.notes for module in artifact.main.modules] == [()] * 4
    for target in (CPU, "cuda:sm_90"):
        fused = [site for site in artifact.main.module(target).sites if site.op in ("linear", "attention", "norm")]
        declined = [site.detail for site in fused if not site.kernel]
        assert not declined
    assert_simulates(artifact, family.module)
    for device in ("cpu", "vulkan"):
        model = anychip.load(artifact, device)
        for call in family.calls:
            with torch.no_grad():
                expected = families.tensors(family.module(**call))
            actual = families.tensors(model(**call))
            assert list(actual) == list(expected)
            assert_same(actual, expected)
