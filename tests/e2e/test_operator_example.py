"""examples/add_rms_norm: an op with two results in one file, and a file for each of its kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers.harness import CPU, assert_same, kernels

import anychip
from anychip.core.records import replace
from anychip.extend import Operator
from anychip.lowering.custom.customization import SECTION
from anychip.support.scripts import running

EXAMPLE = Path(__file__).parents[2] / "examples/add_rms_norm/op.py"
INTERPRETED = """import torch, triton_kernel as theirs
from op import add_rms_norm
x, residual, weight = torch.randn(3, 7, 100), torch.randn(3, 7, 100), torch.randn(100)
outs, chosen = (torch.empty_like(x), torch.empty_like(x)), theirs.configure(x, residual, weight, 0.1)
theirs.add_rms_norm[chosen.grid(chosen.arguments)](x, residual, weight, *outs, eps=0.1, **chosen.arguments)
torch.testing.assert_close(outs, add_rms_norm(x, residual, weight, 0.1))"""


@pytest.fixture(scope="module")
def example():
    with running(EXAMPLE, "the example") as script:
        return script


@pytest.fixture(scope="module")
def compiled(example):
    module, *inputs = example.model()
    return module, anychip.compile(module, *inputs, [CPU, "vulkan", "cuda:sm_90"], extensions=example.EXTENSIONS)


def test_each_target_has_its_kernel(compiled):
    found = [kernels(compiled[1], target)[0] for target in (CPU, "vulkan", "cuda:sm_90")]
    assert found == ["vector.add_rms_norm", "shader.add_rms_norm", "triton.add_rms_norm"]


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_the_kernels_give_both_results(compiled, vulkan, device):
    module, model = compiled[0], anychip.load(compiled[1], device)
    for x in map(torch.randn, [(1, 100), (70, 100)]):
        total = module.mix(x).detach() + x
        assert_same(model(x), (F.rms_norm(total, (100,), module.weight.detach(), 1e-6), total))


def test_the_triton_kernel_equals_the_definition():
    paths = os.pathsep.join([str(EXAMPLE.parent), *sys.path])
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, "-c", INTERPRETED], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_without_the_extension_the_definition_stands_in(compiled):
    module, artifact = compiled
    kept = {name: section for name, section in artifact.sections.items() if name != SECTION}
    bare = replace(artifact.with_entry(replace(artifact.main, modules=())), sections=kept)
    rebuilt, x = anychip.compile(bare, targets=CPU), torch.randn(9, 100)
    sites = {site.op: site.kernel for site in rebuilt.main.module(CPU).sites}
    assert sites == {"demo::add_rms_norm": None, "linear": "vector.matmul", "norm": "vector.norm"}
    assert_same(anychip.load(rebuilt)(x), tuple(each.detach() for each in module(x)))


def test_the_definition_gives_the_gradient(example):
    operands = [torch.randn(shape, requires_grad=True) for shape in [(3, 8), (3, 8), (8,)]]
    x, residual, weight = operands
    ours, theirs = example.add_rms_norm(*operands), (F.rms_norm(x + residual, (8,), weight, 1e-6), x + residual)
    seeds = torch.randn(3, 8), torch.randn(3, 8)
    torch.testing.assert_close(*(torch.autograd.grad(each, operands, seeds) for each in (ours, theirs)))


def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Operator("double", double), "has a namespace"),
        (lambda: Operator("mine::double", lambda x: x * 2), "Cannot define the op mine::double: .*annotation"),
        (lambda: Operator("mine::two words", double), "Cannot define the op"),
        (lambda: Operator("mine::double", double, kernels=[double]), "kernels of mine::double are a list"),
    ],
)
def test_mistakes_are_named(example, make, message):
    with pytest.raises(anychip.CompileError, match=message):
        anychip.compile(*example.model(), CPU, extensions=[make()])


def test_an_operator_that_is_not_listed_is_named(example):
    with pytest.raises(anychip.CompileError, match=r"demo.*add_rms_norm(.|\n)*xtension"):
        anychip.compile(*example.model(), CPU)
