"""The ops on a KV cache in fp8: vector kernels and shaders. Triton has its cases."""

import pytest
from cases.fp8_cache import assert_every_form
from helpers.harness import CPU

from anychip.targets.cpu import features


def test_vector():
    assert_every_form(CPU, "f32")


def test_vector_in_bf16():
    """With dot products of pairs, where the processor has those."""
    assert_every_form(f"{CPU}-bf16" if "avx512_bf16" in features.features() else CPU, "bf16")


@pytest.mark.usefixtures("vulkan")
def test_shader():
    """Whole models have the other forms, and tests/matrices has one in 16 bits."""
    assert_every_form("vulkan", "f32", ["cross", "bias", "heads of 300"])
