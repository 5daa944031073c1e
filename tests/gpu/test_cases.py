"""Model families, operators, long sums, overlapping writes and large models agree with PyTorch, in each type."""

from functools import partial

import pytest
from cases import accuracy, attention, decisions, fusion, inlining, operators, overlaps, recurrent, shaders, suites
from helpers import matrix

SUITES = {name: suites.recipes(name) for name in ("families", "large", "race")}
MODULES = (operators, attention, accuracy, overlaps, fusion, inlining, shaders, recurrent, decisions)
SUITES |= {each.__name__.split(".")[-1]: suites.of_module(each) for each in MODULES}
# PyTorch has no f16 form of these.
ONLY_F32 = {"pooling", "resampling", "fourier_transforms", "complex_arithmetic", "masked_rows"}
ONLY_F32 |= {"long_rows", "binary_edges", "elementary_functions"}  # their results are too large for f16


def cases():
    for suite, recipes in SUITES.items():
        for name, recipe in recipes.items():
            for dtype in ["f32"] if name in ONLY_F32 else recipe.dtypes:
                marks = [pytest.mark.large] * recipe.large + [pytest.mark.backends("cuda")] * (suite == "race")
                marks += [pytest.mark.backends("vulkan")] * (suite == "shaders")
                yield pytest.param(suite, name, dtype, marks=marks)


@pytest.mark.parametrize(("suite", "name", "dtype"), list(cases()))
def test_case(suite, name, dtype, device, built):
    recipe = SUITES[suite][name]
    path = built(f"{suite}.{name}.{dtype}", partial(matrix.build, recipe, dtype))
    case, model = matrix.load(recipe, path, device)
    print(verdict := matrix.judge(recipe, case, model, dtype))
    assert not verdict.faults, "\n".join(verdict.faults)
    assert len(verdict.refusals) < len(case.calls)
