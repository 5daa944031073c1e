"""The tests of kernels/test_vector.py on the other instruction sets, and a build for those that do not run here."""

import pytest

from anychip.targets.cpu.targets import TARGETS

from ...kernels.test_vector import (  # noqa: F401
    KERNELS,
    MAIN,
    NEON_SHAPED,
    RUNNABLE,
    build,
    test_activation_over_the_whole_range,
    test_buffers_may_start_inside_an_allocation,
    test_function_is_within_three_ulp,
    test_kernel_matches_float64,
    test_stores_round_to_nearest_even,
)


@pytest.fixture(
    scope="module", params=[each for each in (*RUNNABLE, NEON_SHAPED) if each != MAIN], ids=lambda each: each.name
)
def target(request):
    return request.param


@pytest.mark.parametrize("foreign", [t for t in TARGETS if t.vectors and t not in RUNNABLE], ids=lambda t: t.name)
def test_compiles_for_other_processors(foreign):
    names = ("linear f16", "linear bf16", "attention padding", "attention f16", "attention largest", "layer norm")
    names += ("linear paired", "convolution stem", "depthwise", "winograd", "pooling max")
    assert build(foreign, [KERNELS[name] for name in names])
