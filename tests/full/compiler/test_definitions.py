"""Ops' traced definitions as compiled code, users' ops in harder places, and an op that cannot be simulated."""

from pathlib import Path

import pytest
import torch
from helpers.harness import CPU, Lambda, assert_same, dynamic, kernels
from helpers.plugins import substitute
from torch import nn

import anychip
from anychip.compiler.checking import isolated_ops
from anychip.ops.norm import Norm
from anychip.support.scripts import running
from anychip.targets import TARGETS

EXAMPLE = Path(__file__).parents[3] / "examples/add_rms_norm/op.py"


@pytest.mark.parametrize("options", [{}, {"quantize": "w8a8"}], ids=str)
def test_fallbacks_on_images_of_any_size(options, monkeypatch):
    """Each size follows from the last, and no tensor has it before its op runs."""
    layers = nn.Sequential(
        nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 8, 3, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 4, 3, 1, 1)
    )
    substitute(monkeypatch, TARGETS[CPU].as_plain())
    artifact = anychip.compile(layers, (torch.randn(2, 4, 33, 40),), None, dynamic((0, 2, 3))[0], CPU, **options)
    assert kernels(artifact) == [None] * 3
    x = torch.randn(3, 4, 50, 37)
    actual, expected = anychip.load(artifact)(x), layers(x).detach()
    assert (actual - expected).norm() / expected.norm() < (0.03 if options else 1e-5)


def test_a_users_op_in_bf16_with_a_result_that_nothing_reads():
    with running(EXAMPLE, "the example") as example:
        block = example.Block()
    module, x = Lambda(lambda x, block: block(x)[0], block=block), torch.randn(9, 100)
    artifact = anychip.compile(module, (x[:5],), None, dynamic((0,)), CPU, "bf16", extensions=example.EXTENSIONS)
    assert kernels(artifact)[0] == "vector.add_rms_norm"
    assert_same(anychip.load(artifact)(x).bfloat16(), module(x).detach().bfloat16())


@pytest.mark.falls_back
def test_an_op_that_cannot_be_simulated_leaves_the_others_checked(monkeypatch, caplog):
    def fail(*_, **__):
        raise RuntimeError("no such function")

    monkeypatch.setattr(Norm, "simulate", fail)
    monkeypatch.setattr(isolated_ops, "are_needed", lambda *_: True)
    module, args = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)), (torch.randn(3, 8),)
    artifact = anychip.compile(module, args, targets=CPU)
    outputs = artifact.derived(artifact.main, "ops").program.signature.outputs
    assert [spec.name for spec in outputs] == ["linear in 0, 1", "linear in 2, 3"]
    assert "checked only through the model's outputs" in caplog.text
    with pytest.raises(anychip.CompileError, match=r"cannot be checked on its own.*no such function"):
        anychip.compile(module, args, targets=CPU, strict=True)
    monkeypatch.setattr(isolated_ops, "_tells_little", lambda answer: True)
    with pytest.raises(anychip.CompileError, match="cannot be checked on its own"):
        anychip.compile(module, args, targets=CPU)
