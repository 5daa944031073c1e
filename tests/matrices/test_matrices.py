"""The shaders with cooperative matrices, under Khronos's validation layer. `scripts/test-matrices` runs them."""

import struct

import pytest
import torch
from cases import fp8_cache, language_models, quantized, shaders, step_ops, suites
from helpers import matrix
from helpers.harness import Lambda
from helpers.spirv_val import complaints
from torch import nn

import anychip
from anychip.artifact.iree_module import IreeModule
from anychip.targets.vulkan import device
from anychip.targets.vulkan.driven_by_iree import CountedExecutable

MATRICES = "vulkan:matrix-8"
RECIPES = suites.of_module(shaders)


@pytest.fixture(autouse=True)
def valid_calls(vulkan, capfd):
    yield
    assert "Validation Error" not in (printed := "".join(capfd.readouterr())), printed[:3000]


def configs(entry, target):
    return [site.detail for site in entry.module(target).sites if site.kernel]


@pytest.mark.parametrize("name", RECIPES)
def test_case(name):
    artifact = matrix.build(RECIPES[name], "f16", [MATRICES])
    assert name == "reductions" or any("in matrices of 8" in each for each in configs(artifact.main, MATRICES))
    verdict = matrix.judge(RECIPES[name], *matrix.load(RECIPES[name], artifact, "vulkan"), "f16")
    assert (verdict.faults, verdict.refusals) == ([], [])


@pytest.mark.parametrize(
    ("scheme", "kind"), [*((scheme, quantized.Layers) for scheme in ("int4", "w8a8")), ("fp8", quantized.Convolutions)]
)
@torch.no_grad()
def test_quantized(scheme, kind):
    module = kind()
    artifact = anychip.compile(module, module.inputs(2), None, module.shapes, MATRICES, "f16", quantize=scheme)
    assert sum("in matrices" in each for each in configs(artifact.main, MATRICES)) >= 3
    model = anychip.load(artifact)
    for inputs in map(module.inputs, (1, 141) if kind is quantized.Layers else (3,)):
        found, expected = model(*inputs), module(*inputs)
        assert min(quantized.decibels(found[name], expected[name]) for name in expected) > quantized.FLOORS[scheme]


def test_an_infinite_value_in_the_last_row_stays_infinite():
    q, v = torch.zeros(1, 1, 5, 16), torch.ones(1, 1, 5, 16)
    module = Lambda(lambda q, v: nn.functional.scaled_dot_product_attention(q, q, v))
    model = anychip.load(anychip.compile(module, (q, v), targets=MATRICES, dtype="f16"))
    v[0, 0, -1, 3] = torch.inf
    torch.testing.assert_close(model(q, v).float(), module(q, v), rtol=2e-3, atol=0)


def test_the_ops_of_a_step():
    artifact = step_ops.assert_every_form(MATRICES, torch.float16)
    assert sum("in matrices" in each for each in configs(artifact.main, MATRICES)) == 5


def test_generation():
    """The compile's check compares the step's logits with PyTorch's, for prompts and for single tokens."""
    model = language_models.build("mistral", num_hidden_layers=1, hidden_size=128)
    artifact = anychip.compile(model, targets=MATRICES, dtype="f16")
    assert any("in matrices" in each for each in configs(artifact.step(), MATRICES))
    with anychip.LLM(artifact, "vulkan") as llm:
        (answer,) = llm.generate([prompt := [*range(100, 170)]], max_tokens=3, temperature=0, logprobs=0)
    logits = model(torch.tensor([prompt + answer.token_ids])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(3), answer.token_ids]
    assert [step.logprob for step in answer.logprobs] == pytest.approx(expected.tolist(), abs=0.05)
    fp8_cache.assert_generates(artifact, "vulkan")


def test_a_plain_vulkan_file_gives_this_driver_its_matrices():
    model = anychip.load(anychip.compile(nn.Linear(128, 128), torch.randn(9, 128), targets="vulkan", dtype="f16"))
    assert (model.target, model.status) == (MATRICES, "checked when compiled")


def test_irees_driver_runs_them_too(monkeypatch):
    """It gets the modules that have no launch plan."""
    monkeypatch.setattr(device, "_is_planned", lambda module: False)
    artifact = anychip.compile(module := nn.Linear(128, 128), x := torch.rand(9, 128), targets=MATRICES, dtype="f16")
    model = anychip.load(artifact)
    assert isinstance(model._executor.executable, CountedExecutable)
    torch.testing.assert_close(model(x).float(), module(x), atol=5e-3, rtol=0)


def test_the_shaders_of_real_cards_are_valid_and_spirv_val_would_tell():
    """No lavapipe has matrices of 16, or of bf16."""
    artifact = matrix.build(RECIPES["attention"], "bf16", ["vulkan:matrix-16"])
    assert "cooperativeMatrix16x16x16bf16" in artifact.main.modules[0].requires
    code = artifact.code(artifact.main, "vulkan:matrix-16").tobytes()
    assert not complaints(code)
    without_model = code.replace(struct.pack("<II", 0x20011, 5345), struct.pack("<II", 0x20011, 1))
    assert len(complaints(without_model)) == sum("attention" in name for name in IreeModule(code).kernels()) == 4
