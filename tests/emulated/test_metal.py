"""Every case that Vulkan runs in CI, on the Metal emulator. CI itself runs tests/full/kernels/test_metal.py."""

import pytest
import torch
from cases import accuracy, attention, fusion, language_models, operators, recurrent
from cases.quantized import FLOORS, Convolutions, Layers, decibels
from helpers.harness import CPU, assert_agrees

import anychip

pytestmark = pytest.mark.usefixtures("metal")

CASES = operators.CASES | attention.CASES | fusion.CASES | recurrent.CASES


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]()
    assert_agrees(case.module, case.args, None, case.dynamic_shapes, case.other_args, ["metal"])


@pytest.mark.parametrize("name", accuracy.CASES)
def test_accuracy(name):
    accuracy.assert_accurate(name, "metal")


@pytest.mark.parametrize(("model", "scheme"), [*((Layers, scheme) for scheme in FLOORS), (Convolutions, "w8a8")])
def test_quantization(model, scheme):
    module = model()
    artifact = anychip.compile(module, module.inputs(3), None, module.shapes, [CPU, "metal"], quantize=scheme)
    inputs = module.inputs(2 if model is Convolutions else 141)
    with torch.no_grad():
        expected, cpu, metal = module(*inputs), *(anychip.load(artifact, each)(*inputs) for each in ("cpu", "metal"))
    for name in expected:
        assert decibels(metal[name], expected[name]) > FLOORS[scheme] and decibels(metal[name], cpu[name]) > 70, name


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "mistral"])
def test_generation(name):
    model = language_models.build(name)
    language_models.assert_family(model, anychip.compile(model, targets="metal"), "metal", 8)
