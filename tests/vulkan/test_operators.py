"""The operator and attention cases are right on Vulkan."""

import attention_cases
import operator_cases
import pytest
from harness import assert_agrees

CASES = operator_cases.CASES | attention_cases.CASES


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]()
    assert_agrees(case.module, case.args, None, case.dynamic_shapes, case.other_args, target="vulkan")
