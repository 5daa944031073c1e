"""Every form of paged attention, the gated delta rule and the causal convolution, in a compiled file."""

from functools import partial

import pytest
from cases import fp8_cache, step_ops
from cases.triton_builders import DTYPES

import anychip


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_form(dtype, device, built):
    calls = step_ops.every_call(DTYPES[dtype])
    path = built(f"step_ops.{dtype}", partial(step_ops.compiled, calls), weights=True)
    step_ops.assert_results(anychip.load(path, device), calls)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_form_in_fp8(dtype, device, built):
    calls = fp8_cache.every_call(dtype)
    path = built(f"fp8_cache.{dtype}", partial(fp8_cache.compiled, calls), weights=True)
    fp8_cache.assert_results(anychip.load(path, device, check=False), calls, dtype)
