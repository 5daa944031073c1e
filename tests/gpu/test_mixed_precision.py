"""Under `dtype=`, what 16 bits would ruin stays in f32 on each device."""

import pytest
import torch
from cases import mixed_precision as cases

import anychip

pytestmark = pytest.mark.parametrize("dtype", ["f16", "bf16"])


@pytest.mark.parametrize("make", [cases.positions, cases.extreme_constants, cases.partly_wide])
def test_case(make, dtype, device, built):
    case = make()
    compile = lambda targets: anychip.compile(case.module, case.args, None, case.dynamic_shapes, targets, dtype)  # noqa: E731
    model = anychip.load(built(f"{make.__name__}.{dtype}", compile), device, case.module.state_dict())
    with torch.no_grad():
        for args in case.other_args:
            cases.assert_close(model(*args), case.module(*args), dtype)
