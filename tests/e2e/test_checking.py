"""The compile's check catches wrong code, and a fallback takes its place."""

import pytest
import torch
from helpers.harness import CPU, Lambda, assert_same
from torch import nn, randn

import anychip
from anychip.compiler import stages
from anychip.core.records import replace
from anychip.lowering import pipeline
from anychip.lowering.ir.rewriter import rewrites


def compiled():
    module, x = nn.Sequential(nn.Linear(8, 70), nn.ReLU(), nn.LayerNorm(70), nn.Softmax(-1)), randn(3, 8)
    artifact = anychip.compile(module, (x,), targets=[CPU])
    assert_same(anychip.load(artifact)(x), module(x).detach())
    return artifact


@rewrites("aten.relu")
def drop_relu(op, b):
    return op.operands[0]


@pytest.mark.falls_back
def test_a_faulty_optimisation(monkeypatch):
    monkeypatch.setattr(stages, "SHARED", (drop_relu, *pipeline.SHARED))
    assert "without the passes that fuse ops" in compiled().main.module(CPU).notes[0]


def test_an_example_of_zeros_still_checks_something(monkeypatch):
    monkeypatch.setattr(pipeline, "BEFORE_FUSION", (replace(drop_relu, roots={"aten.sqrt"}), *pipeline.BEFORE_FUSION))
    with pytest.raises(anychip.MismatchError):
        anychip.compile(Lambda(torch.sqrt), (torch.zeros(9),), targets=[CPU])
