"""When the optimised build fails or is wrong, the plain one is used, and the file says so."""

import pytest
from e2e.test_checking import compiled, drop_relu
from helpers.harness import CPU, kernels
from torch import nn, randn

import anychip
from anychip.core.records import replace
from anychip.kernels import offer
from anychip.lowering import pipeline


def garbled(launch, **parts):
    return replace(launch, code=replace(launch.code, **parts))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda offer, site, target: offer(replace(site, bias=False), target), "disagrees with PyTorch"),
        (lambda offer, site, target: garbled(offer(site, target), head="nonsense"), "select_kernels failed"),
        (lambda offer, site, target: garbled(offer(site, target), body="nonsense"), "is not valid"),
    ],
)
@pytest.mark.falls_back
def test_a_faulty_kernel(monkeypatch, caplog, fault, cause):
    def faulty(site, target, choice=None):
        return offer(site, target) if target.plain else fault(offer, site, target)

    monkeypatch.setattr("anychip.kernels.offer", faulty)
    artifact = compiled()
    (note,) = artifact.main.module(CPU).notes
    assert "plain path" in note and cause in note and "Trying the plain path" in caplog.text
    assert kernels(artifact) == [None, None] and artifact.main.module(CPU).checked_on


@pytest.mark.falls_back
def test_a_fault_on_every_path_is_an_error(monkeypatch):
    monkeypatch.setattr(pipeline, "BEFORE_FUSION", (drop_relu, *pipeline.BEFORE_FUSION))
    with pytest.raises(anychip.MismatchError, match=f"The code for {CPU} disagrees with PyTorch"):
        anychip.compile(nn.ReLU(), (-randn(9).abs(),), targets=[CPU])
