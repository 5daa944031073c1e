import numpy as np
import pytest

from anychip.artifact.reference import sample_positions
from anychip.core import sizes
from anychip.core.tolerances import difference, tolerance_for
from anychip.errors import ArtifactError

LOWEST = np.finfo(np.float32).min
ONES = np.ones(1_000_000, np.float32)


@pytest.mark.parametrize(
    ("actual", "expected", "agree"),
    [
        ([1, np.nan, -np.inf], [1.00001, np.nan, -np.inf], True),
        ([1, np.nan], [1, 0], False),
        ([1, np.inf], [1, -np.inf], False),
        ([LOWEST, 1, 2], [LOWEST, 1, 2], True),
        ([LOWEST, 1, 5], [LOWEST, 1, 2], False),  # a masked value must not hide the others' errors
        ([0.1, 0], [0, 0], False),
        (np.append(ONES, 1.05), np.append(ONES, 1), False),  # nor may many right values hide one wrong one
        ([[1, 2]], [1, 2], False),
    ],
)
def test_floats(actual, expected, agree):
    assert difference(np.float32(actual), np.float32(expected)).within(1e-4) == agree


def test_integers_must_be_equal():
    large = np.array([2**60, 1])
    assert not difference(large + np.array([1, 0]), large).within(tolerance_for(large.dtype, "f32"))


@pytest.mark.parametrize(("size", "samples"), [(1, 1), (10, 10), (11, 10), (64 * 1000, 1000), (2**33, 70_000)])
def test_samples_are_distinct_and_reach_every_column(size, samples):
    positions = sample_positions(size, samples)
    assert len(set(positions)) == samples and positions.min() >= 0 and positions.max() == size - 1
    assert samples < 1000 or len(set(positions % 64)) == 64


def test_sizes_are_solved_and_only_arithmetic_is_evaluated():
    assert sizes.solve([(("2*n + 1", "m"), (9, 3))]) == {"n": 4, "m": 3}
    with pytest.raises(ArtifactError):
        sizes.evaluate("().__class__", {})


def test_only_an_odd_call_may_be_very_noisy():
    found = [
        tolerance_for(np.dtype("f4"), "bf16", noise, typical) for typical in (True, False) for noise in (0, 0.1, 9)
    ]
    assert found == pytest.approx([0.04, 0.16, 0.16, 0.04, 0.3, 0.6])


def test_f32_allows_for_a_model_that_amplifies_its_rounding():
    found = [tolerance_for(np.dtype("f4"), "f32", noise) for noise in (1e-6, 5e-4, 0.1)]
    assert found == pytest.approx([1e-4, 8e-3, 0.31])
