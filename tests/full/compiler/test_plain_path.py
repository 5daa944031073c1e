"""When the optimised build fails or is wrong, the plain one is used, and the file says so."""

import pytest
import torch
from helpers.harness import CPU, Lambda, assert_same, kernels
from torch import nn, randn

import anychip
from anychip.compiler import stages
from anychip.core.records import replace
from anychip.kernels import offer
from anychip.lowering import pipeline
from anychip.lowering.ir.rewriter import rewrites


def compiled():
    module, x = nn.Sequential(nn.Linear(8, 70), nn.ReLU(), nn.LayerNorm(70), nn.Softmax(-1)), randn(3, 8)
    artifact = anychip.compile(module, (x,), targets=[CPU])
    assert_same(anychip.load(artifact)(x), module(x).detach())
    return artifact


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


@rewrites("aten.relu")
def drop_relu(op, b):
    return op.operands[0]


@pytest.mark.falls_back
def test_a_faulty_optimisation(monkeypatch):
    monkeypatch.setattr(stages, "SHARED", (drop_relu, *pipeline.SHARED))
    assert "without the passes that fuse ops" in compiled().main.module(CPU).notes[0]


@pytest.mark.falls_back
def test_a_fault_on_every_path_is_an_error(monkeypatch):
    monkeypatch.setattr(pipeline, "LEGALISE", (drop_relu, *pipeline.LEGALISE))
    with pytest.raises(anychip.MismatchError, match=f"The code for {CPU} disagrees with PyTorch"):
        anychip.compile(nn.ReLU(), (-randn(9).abs(),), targets=[CPU])


def test_an_example_of_zeros_still_checks_something(monkeypatch):
    monkeypatch.setattr(pipeline, "LEGALISE", (replace(drop_relu, roots={"aten.sqrt"}), *pipeline.LEGALISE))
    with pytest.raises(anychip.MismatchError):
        anychip.compile(Lambda(torch.sqrt), (torch.zeros(9),), targets=[CPU])
