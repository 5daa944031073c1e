"""The portable kernels, on sizes that leave tails."""

import pytest
import torch
import torch.nn.functional as F
from helpers.harness import assert_same
from torch import nn

import anychip

pytestmark = pytest.mark.usefixtures("vulkan")


class Layers(nn.Module):
    """Aligned rows, then odd ones, and then a matrix that is given the other way round."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(136, 203), nn.Linear(203, 136, bias=False)
        self.third = nn.Parameter(torch.randn(136, 132) / 12)

    def forward(self, x):
        return (self.second(F.gelu(self.first(x))) + x) @ self.third


class Window(nn.Module):
    def forward(self, q, k, v, padding):
        positions = torch.arange(q.shape[2])
        mask = (positions <= positions[:, None]) & (positions > positions[:, None] - 40) & padding[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def compiled(module, example, axes, targets, dtype=None):
    size = torch.export.Dim("size")
    artifact = anychip.compile(module, example, None, tuple({axis: size} for axis in axes), targets, dtype)
    assert not any(module.notes for module in artifact.main.modules)
    return artifact


def assert_linear_layers(dtype):
    module = Layers()
    artifact = compiled(module, (torch.randn(5, 136),), [0], ["vulkan", "metal"][: 1 + (dtype == "f16")], dtype)
    assert [site.kernel for site in artifact.main.module("vulkan").sites] == ["shader.matmul"] * 3
    model = anychip.load(artifact)
    for rows in (1, 37, 523):
        x = torch.randn(rows, 136)
        found, wanted = model(x).float(), module(x).detach()
        assert (found - wanted).abs().max() < {"f32": 1e-5, "f16": 1e-2, "bf16": 8e-2}[dtype]


def test_linear_layers():
    assert_linear_layers("f32")


def test_a_sliding_window_is_found_and_no_scores_are_kept():
    def inputs(length):
        q, k, v = (torch.randn(2, heads, length, width) for heads, width in ((4, 24), (2, 24), (2, 38)))
        return q, k, v, (torch.rand(2, length) < 0.9) | (torch.arange(length) == 0)

    artifact = compiled(Window(), inputs(7), [2, 2, 2, 1], ["vulkan", "cuda:sm_80"])
    for module in artifact.main.modules:
        assert any(each.site.get("window") == 40 and each.sizes["mask_row"] == "0" for each in module.kernel_sites)
    for call in map(inputs, (1, 33, 150)):
        assert_same(anychip.load(artifact)(*call), Window()(*call))
