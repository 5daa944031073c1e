"""Long sums, large indices and extreme values on a CPU."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases import accuracy
from helpers.harness import CPU, Lambda, assert_agrees, kernels
from torch import nn, randn, tensor

import anychip


@pytest.mark.parametrize("name", accuracy.CASES)
def test_case(name):
    accuracy.assert_accurate(name, CPU)


@pytest.mark.parametrize(
    "name",
    ["dynamic_sums", "norms_of_images", "dynamic_running_sums", "attention_to_many_keys", "places_past_two_to_the_31"],
)
def test_longest_case(name):
    accuracy.assert_accurate(name, CPU, longest=True)


@pytest.mark.parametrize("padding", [0, 1])
def test_winograd_keeps_each_window_apart(padding):
    """With zeros among the taps, the huge pixel is in windows whose results are small too."""
    layer, x = nn.Conv2d(48, 80, 3, padding=padding), randn(2, 48, 9, 14)
    layer.weight.data[:, :, 1:] = 0
    artifact = anychip.compile(layer, (x,), targets=CPU)
    assert kernels(artifact) == ["vector.winograd"]
    x[1, 5, 8, 13], x[0, 7, 0, 1] = 1e30, -3e5
    torch.testing.assert_close(anychip.load(artifact)(x), layer.double()(x.double()).float(), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("threads", [1, 2])
def test_subnormal_numbers(threads):
    def function(x, z, double, linear):
        moved = x * 1e30, x.log(), x.log2(), x**0.25, x.sqrt(), x.sum(), x.sign(), linear(x)
        return *moved, z.exp(), z.sigmoid(), z.softmax(0), double.log(), double * 1e300

    module = Lambda(function, linear=accuracy.positive(nn.Linear(3, 16, bias=False)))
    example = torch.rand(3), torch.rand(3), torch.rand(3).double()
    model = anychip.load(anychip.compile(module, example, targets=CPU), threads=threads)
    inputs = tensor([1e-40, 1e-45, 3e-39]), tensor([0.0, -90, -95]), tensor([1e-310, 1e-320, 1], dtype=torch.double)
    for ours, right in zip(model(*inputs), module.double()(*(x.double() for x in inputs)), strict=True):
        if right.shape == (3,) and right[0] == 0.5:  # PyTorch's own sigmoid overflows to zero there
            right = inputs[1].sigmoid().double()
        torch.testing.assert_close(ours.double(), right, rtol=1e-5, atol=3e-45)


def test_the_callers_flushing_is_kept():
    model = anychip.load(anychip.compile(Lambda(lambda x: x * 1e30), (randn(1),), targets=CPU), threads=1)
    tiny = tensor([1e-40])
    torch.set_flush_denormal(True)
    try:
        result, after = model(tiny), tiny * 1e30
    finally:
        torch.set_flush_denormal(False)
    assert (float(result), float(after)) == (pytest.approx(1e-10, rel=1e-4, abs=0), 0)


@pytest.mark.parametrize("function", [torch.inverse, lambda a: torch.linalg.solve(a, a[0])], ids=["inv", "solve"])
def test_singular_matrix_is_an_error(function):
    model = anychip.load(anychip.compile(Lambda(function), (randn(2, 2),), targets=CPU))
    with pytest.raises(anychip.InputError, match="singular"):
        model(tensor([[1.0, 2], [2, 4]]))


def test_margin_losses():
    def losses(x, label, labels):
        single = (
            F.multi_margin_loss(x, label, reduction="none"),
            F.multi_margin_loss(x[0], label[0], 2, 0.5, x[2].exp()),
        )
        return single, F.multilabel_margin_loss(x, labels, reduction="none"), F.multilabel_margin_loss(x[1], labels[1])

    labels = tensor([1, 2, 0]), tensor([[1, -1, 0, 0], [2, 0, -1, 3], [3, 3, 1, 0]])
    infinite = tensor([[1, math.inf, 2, math.inf], [-math.inf, 1, 2, 3], [0.5, 1, -math.inf, 0]])
    assert_agrees(Lambda(losses), (randn(3, 4), *labels), other_args=[(infinite, *labels)])


def test_attention_that_zeroes_its_nan_weights():
    """As ONNX writes SDPA out."""

    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return torch.where(weights.isnan(), 0, weights) @ v

    q, k, v = randn(3, 1, 2, 20, 8)
    poisoned = q.index_fill(2, tensor([3]), math.nan)
    assert kernels(assert_agrees(Lambda(attend), (q, k, v), other_args=[(poisoned, k, v)])) == [
        "vector.flash_attention"
    ]
