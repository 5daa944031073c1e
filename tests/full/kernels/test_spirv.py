"""The portable kernels in 16 bits, and at lavapipe's limit."""

import pytest
import torch
import torch.nn.functional as F
from cases import shaders, suites
from helpers import matrix
from helpers.harness import assert_same, kernels
from torch import nn

import anychip

from ...kernels.test_spirv import assert_linear_layers, compiled

pytestmark = pytest.mark.usefixtures("vulkan")


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_linear_layers(dtype):
    assert_linear_layers(dtype)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("batched_products", "f32"), ("convolutions", "f32"), ("attention", "bf16"), ("reductions", "bf16")],
)
def test_case(name, dtype):
    recipe = suites.of_module(shaders)[name]
    artifact = matrix.build(recipe, dtype, ["vulkan:desktop"])
    assert name == "reductions" or all(kernels(artifact, "vulkan:desktop"))
    verdict = matrix.judge(recipe, *matrix.load(recipe, artifact, "vulkan"), dtype)
    assert (verdict.faults, verdict.refusals) == ([], [])


def test_attention_that_lavapipe_would_cut_short_is_refused():
    class Attend(nn.Module):
        def forward(self, k):
            return F.scaled_dot_product_attention(k[:, :, :1], k, k)

    model = anychip.load(compiled(Attend(), (torch.randn(1, 1, 9, 8),), [2], ["vulkan"]))
    assert_same(model(k := torch.randn(1, 1, 29_000, 8)), Attend()(k))
    with pytest.raises(anychip.DeviceError, match="65,535 steps"):
        model(torch.randn(1, 1, 31_000, 8))
