"""Operators reach the shared IR, and a simulation of that IR gives PyTorch's answers."""

import pytest
from cases import attention, operators
from helpers.harness import assert_simulates, without_code

CASES = operators.CASES | attention.CASES
# A few that are quick to export. full/matrix compiles and runs every case.
NAMES = ["bytes_are_unsigned", "promotion", "reductions_with_nans", "convolutions", "scatters", "causal_forms"]


@pytest.mark.parametrize("name", NAMES)
def test_case(name):
    case = CASES[name]()
    assert_simulates(without_code(case.module, case.args, None, case.dynamic_shapes), case.module)
