"""Generated kernels are right on the CPU, for vectors of each width, and compile for each kind of GPU."""

import pytest
from cases.fusion import CASES
from helpers.harness import CPU, assert_agrees

import anychip


@pytest.mark.parametrize("target", sorted({CPU, "cpu:x86-64-v3"} if "x86" in CPU else {CPU}))
@pytest.mark.parametrize("name", CASES)
def test_case(name, target):
    case = CASES[name]()
    assert_agrees(case.module, case.args, None, case.dynamic_shapes, case.other_args, (target,))


@pytest.mark.parametrize("name", ["transposes", "gathers", "split_reductions"])
def test_code_for_gpus(name):
    case = CASES[name]()
    artifact = anychip.compile(case.module, case.args, None, case.dynamic_shapes, "cuda:sm_80,rocm:gfx1100", "bf16")
    assert [module.plain for module in artifact.main.modules] == [False, False]
