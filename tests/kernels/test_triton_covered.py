"""tests/gpu/test_triton.py runs the configurations that the cases offer, so there must be no others."""

from itertools import product

import pytest
from cases.triton_kernels import CASES

from anychip.core.records import replace
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Attention, Convolution, Linear, Size
from anychip.kernels.triton import planner
from anychip.targets import TARGETS


def configurations(sites, chip):
    offers = (planner.plans(site, chip) for site in sites)
    return {(plan.kernel, plan.config) for plans in offers if not isinstance(plans, Declined) for plan in plans}


def resized(site):
    """The site in many other sizes."""
    counts, widths = (1, 16, 100, 20000), (64, 100, 768, 32768)
    if isinstance(site, Linear):
        for rows, inputs, outputs in product(counts, widths, widths):
            yield replace(site, sizes={"rows": Size(rows)}, inputs=inputs, outputs=outputs)
    if isinstance(site, Convolution) and site.groups == 1:
        for batch, channels, outputs in product(counts, widths, widths):
            pixels = {"batch": Size(batch), "out_height": Size(1), "out_width": Size(1)}
            yield replace(site, sizes={**site.sizes, **pixels}, channels=channels, outputs=outputs)
    if isinstance(site, Attention):
        for queries, size in product(counts, (16, 64, 128, 256, 512)):
            yield replace(site, sizes={**site.sizes, "queries": Size(queries)}, head_size=size, value_size=size)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_the_cases_offer_every_configuration(dtype):
    sites = [make(dtype).site for make in CASES.values()]
    others = [other for site in sites for other in resized(site)]
    for chip in (TARGETS[name].triton for name in ("cuda:sm_80", "cuda:sm_90")):
        assert not sorted(configurations(others, chip) - configurations(sites, chip))


@pytest.mark.parametrize(("size", "value_size", "block"), [(20, 16, 32), (64, 32, 64), (16, 64, 64)])
def test_split_attention_has_no_block_of_values_narrower_than_its_heads(size, value_size, block):
    """On a Hopper card those gave NaN or faulted, which no interpreter shows."""
    site = replace(CASES["attention"]("f32").site, head_size=size, value_size=value_size)
    assert {plan.constants["VALUE_BLOCK"] for plan in planner.plans(site, TARGETS["cuda:sm_90"].triton)} == {block}
