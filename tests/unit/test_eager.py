"""PyTorch's own answers, as the reference computes them."""

import pytest
import torch

from anychip.frontend.reference.eager import FastMatmulMode


@pytest.mark.parametrize("bias", [(), (1000,), (3, 1), (3, 1000)])
def test_a_large_narrow_product_is_rounded_once(bias):
    """Small whole numbers make the f32 sums exact in any order."""
    bias, x, weight = (torch.randint(-9, 9, shape).bfloat16() for shape in (bias, (3, 600), (1000, 600)))
    with FastMatmulMode():
        plain, biased = x @ weight.T, torch.addmm(bias, x, weight.T, beta=3, alpha=2)
    exact = x.double() @ weight.T.double()
    assert plain.equal(exact.bfloat16()) and biased.equal((3 * bias.double() + 2 * exact).bfloat16())
