"""A module without a launch plan says why, in its file and through `inspect`."""

import pytest
import torch
from helpers.harness import CPU, Lambda, dynamic, without_code

import anychip
from anychip.artifact import plan_section
from anychip.cli import main
from anychip.lowering import pipeline
from anychip.lowering.iree import driver
from anychip.targets import TARGETS

CUDA = "cuda:sm_90"


def reason(artifact):
    has_plan, words = plan_section.describe(artifact, artifact.main, artifact.main.modules[0])
    assert not has_plan and not artifact.size(artifact.main.section("plan/"))
    return words


def test_a_product_that_no_kernel_took(tmp_path, capsys):
    x = torch.ones(32, 32, dtype=torch.float64)
    anychip.compile(Lambda(torch.matmul), (x, x + 1), targets=CUDA).save(path := tmp_path / "model.anychip")
    assert main(["inspect", str(path)]) == 0
    assert "no launch plan: no kernel of ours took one of its products" in capsys.readouterr().out


@pytest.mark.parametrize(("target", "words"), [(CUDA, "plain path"), (CPU, "does not record")])
def test_the_plain_path_and_other_backends(target, words):
    artifact = without_code(Lambda(torch.relu), torch.ones(4), None, dynamic((0,)))
    built = driver.compile_module(pipeline.lower(artifact.program(artifact.main), TARGETS[target].as_plain()))
    assert words in built.module.no_plan and (built.module.plan_version, built.plan) == (None, b"")
