"""Long sums, large indices and extreme values on Vulkan."""

import re

import pytest
import torch
from cases import accuracy
from helpers.harness import Lambda, dynamic, without_fusion
from torch import randn

import anychip

pytestmark = pytest.mark.usefixtures("vulkan")


@pytest.mark.parametrize("name", accuracy.CASES)
def test_case(name):
    accuracy.assert_accurate(name, "vulkan")


def test_a_driver_may_not_simplify_a_sums_carry_away():
    """lavapipe would not, so the decoration that stops NVIDIA's driver is looked for in the code."""
    artifact = anychip.compile(Lambda(torch.sum), randn(100_003), targets="vulkan,metal")
    spirv, metal = (artifact.code(artifact.main, target).tobytes() for target in ("vulkan", "metal"))
    assert len(re.findall(b"\x47\0\3\0....[\x2a]\0\0\0", spirv, re.DOTALL)) >= 3
    assert b"spvFSub" in metal


def test_subnormal_factor_is_refused():
    with pytest.raises(anychip.CompileError, match="would read the constant 1e-40 as zero"):
        anychip.compile(Lambda(lambda x: x * 1e-40), (randn(3),), targets="vulkan")


@pytest.mark.parametrize("fused", [False, True])
def test_sum_past_two_to_the_31_is_refused(fused, monkeypatch):
    """The pairs are never in memory, so no limit on a buffer stops them."""
    if not fused:
        without_fusion(monkeypatch)
    flat = (lambda pairs: pairs.flatten().flip(0)) if fused else (lambda pairs: pairs)  # or its loops would stay apart
    module = Lambda(lambda x, y: flat(x[:, None] - y).abs().sum())
    model = anychip.load(anychip.compile(module, (randn(5), randn(6)), None, dynamic((0,), (0,)), "vulkan"), "vulkan")
    with pytest.raises(anychip.DeviceError, match="32-bit indices"):
        model(randn(65536), randn(65537))
    assert float(model(torch.ones(3), torch.zeros(4))) == 12
