"""The ops on a KV cache in fp8: vector kernels and shaders. Triton has its cases."""

import pytest
from cases.fp8_cache import assert_every_form
from helpers.harness import CPU


def test_vector():
    assert_every_form(CPU, "f32")


@pytest.mark.usefixtures("vulkan")
def test_shader():
    """tests/matrices has them in 16 bits."""
    assert_every_form("vulkan", "f32")
