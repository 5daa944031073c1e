"""Each scheme keeps a real language model small, and near its perplexity on text that it was not calibrated on."""

from pydoc_data.topics import topics

import pytest
from helpers.on_demand import targets_for

import anychip
from benchmarks import quantization

# The largest share of the f32 weights' size, and the largest rise in perplexity. docs/benchmarks.md has the figures.
LIMITS = {"int8": (0.26, 0.01), "w8a8": (0.26, 0.03), "fp8": (0.26, 0.05), "int4": (0.18, 0.15)}


@pytest.mark.parametrize("scheme", LIMITS)
def test_scheme(scheme, device, tmp_path, pytestconfig):
    manual, calibration, other = "\n".join(topics.values()), tmp_path / "first.txt", tmp_path / "second.txt"
    calibration.write_text(manual[: len(manual) // 2], encoding="utf-8")
    other.write_text(manual[len(manual) // 2 :], encoding="utf-8")
    quantization.build(scheme, calibration, targets_for(pytestconfig, [device])).save(path := tmp_path / "lm.anychip")
    with anychip.load(path, device) as model:
        print(found := quantization.costs(model, {"manual": other}))
    assert found["size"] <= LIMITS[scheme][0] and found["manual_rise"] <= LIMITS[scheme][1]
