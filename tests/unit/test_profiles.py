"""A profile measures each kernel against the least time that its device could take."""

import pytest

from anychip.artifact.manifest import KernelCost, Module
from anychip.profiling import Profile
from anychip.runtime.device import Limits

LIMITS = Limits(bandwidth=1e9, rates={"f32": 1e12})


def lines(costs, *dispatches, limits=LIMITS):
    module = Module("cpu:any", (), 0, "IREE", (), (), costs=tuple(costs))
    return {line.name: line for line in Profile.of([list(dispatches)], module, limits, {"n": 1000}).by_symbol}


def test_the_slower_of_moving_and_computing_is_the_limit():
    costs = [KernelCost(("copy",), "1000*n"), KernelCost(("small", "large"), "4*n", "3000000*n", "f32")]
    found = lines(costs, ("copy", 4.0), ("large", 6.0))
    assert (found["copy"].bytes, found["copy"].limit, found["large"].limit) == (10**6, "memory", "arithmetic")
    assert (found["copy"].of_limit, found["large"].of_limit) == pytest.approx((0.25, 0.5))


def test_the_launches_of_one_kernel_are_summed():
    costs = [KernelCost(("copy",), "1000000"), KernelCost(("copy",), "3000000")]
    assert lines(costs, ("copy", 1.0), ("copy", 7.0))["copy"].of_limit == pytest.approx(0.5)


@pytest.mark.parametrize(
    "costs",
    [
        [],
        [KernelCost(("k",), "4*derived")],
        [KernelCost(("k",), "4", "8", "int8")],
        [KernelCost(("k",), "4"), KernelCost(("k",), "400")],  # of which one ran
    ],
)
def test_what_is_unknown_is_left_out(costs):
    assert lines(costs, ("k", 1.0))["k"].of_limit is None
