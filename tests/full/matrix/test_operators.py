"""The operator and attention cases are right on the CPU and on Vulkan."""

import pytest
from cases import attention, operators
from helpers.harness import CPU, assert_agrees, assert_simulates, kernels
from torch.utils import _pytree as pytree

pytestmark = pytest.mark.usefixtures("vulkan")

CASES = operators.CASES | attention.CASES


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]()
    artifact = assert_agrees(case.module, case.args, None, case.dynamic_shapes, case.other_args, (CPU, "vulkan"))
    assert_simulates(artifact, case.module)
    if name in attention.CASES:  # every form reaches the kernel
        assert kernels(artifact) == ["vector.flash_attention"] * len(pytree.tree_leaves(case.module(*case.args)))
