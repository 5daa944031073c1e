import pytest
from attention_cases import CASES
from harness import assert_agrees, kernels
from torch.utils import _pytree as pytree


@pytest.mark.parametrize("name", CASES)
def test_every_form_reaches_the_kernel_and_agrees(name):
    case = CASES[name]()
    artifact = assert_agrees(case.module, case.args, None, case.dynamic_shapes, case.other_args)
    assert kernels(artifact) == ["vector.flash_attention"] * len(pytree.tree_leaves(case.module(*case.args)))
