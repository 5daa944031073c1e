"""The Triton kernels in its interpreter: the other chips and types, the large cases, and every configuration."""

import pytest

from ...kernels import test_triton_interpreted as quick

interpreter = quick.interpreter


@pytest.mark.parametrize(
    ("name", "target", "dtype"), [each for each in quick.EVERY_VARIANT if not quick.is_quick(*each)]
)
def test_matches_pytorch(interpreter, name, target, dtype):
    quick.assert_matches_pytorch(interpreter, name, target, dtype)


@pytest.mark.parametrize(
    "name", ["linear, gated", "linear, deep", "attention, causal, more keys", "convolution, deep", "int4, deep"]
)
@pytest.mark.slow
def test_every_configuration(interpreter, name):
    for choice, plan in enumerate(quick.plans(quick.CASES[name]("f16"), "cuda:sm_90")):
        error = interpreter(name, "cuda:sm_90", "f16", choice)
        assert isinstance(error, float) and error <= 1, (plan.config, error)
