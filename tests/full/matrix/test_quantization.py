"""Each scheme is near the float model, the same on the CPU and on Vulkan, and builds for the other targets."""

import pytest
import torch
from cases.quantized import FLOORS, Convolutions, Layers, decibels
from helpers.harness import CPU, kernels

import anychip
from anychip.targets import parse_targets

pytestmark = pytest.mark.usefixtures("vulkan")

OTHERS = {
    "int8": ["rocm:gfx942", "cpu:riscv64"],
    "w8a8": ["cuda:sm_80", "cpu:x86-64-v4-vnni", "cpu:aarch64-dotprod"],
    "fp8": ["cuda:sm_90", "metal"],
    "int4": ["cuda:sm_90", "cuda:sm_75"],
}


def check(module, scheme, others=()):
    targets = [CPU, "vulkan", *others]
    artifact = anychip.compile(module, module.inputs(9), None, module.shapes, targets, quantize=scheme)
    assert not any(built.notes for built in artifact.main.modules)
    cpu, vulkan = anychip.load(artifact, "cpu"), anychip.load(artifact, "vulkan")
    for count in (1, 2, 3) if isinstance(module, Convolutions) else (1, 2, 10, 141):
        inputs = module.inputs(count)
        with torch.no_grad():
            expected, ours, portable = module(*inputs), cpu(*inputs), vulkan(*inputs)
        for name in expected:
            assert decibels(ours[name], expected[name]) > FLOORS[scheme], name
            assert decibels(portable[name], ours[name]) > 70, name
    return artifact


@pytest.mark.parametrize("scheme", FLOORS)
def test_layers(scheme):
    artifact = check(Layers(), scheme, OTHERS[scheme])
    assert kernels(artifact) == ["vector.matmul"] * 4
    multiplies = "triton.matmul" if scheme in ("w8a8", "fp8") else "triton.packed_matmul"
    for target in parse_targets(OTHERS[scheme]):
        details = [site.detail for site in artifact.main.module(target.name).sites]
        if target.triton and target.name != "cuda:sm_75":
            assert kernels(artifact, target.name) == ["triton.packed_matmul", *[multiplies] * 3]
        if scheme in ("w8a8", "fp8") and target.name != "metal":
            assert sum("products" in detail for detail in details) == 3  # the tied layer keeps its inputs
    weights = artifact.main.program.weights
    assert not [name for name, derivation in weights.items() if derivation.dtype == "f32" and len(derivation.shape) > 1]
    assert sum(name.endswith(":codes") for name in weights) == 4
    for module in artifact.main.modules:  # no weight is held in two layouts
        assert len({binding.weight for binding in module.bindings}) == len(module.bindings)


def test_convolutions():
    artifact = check(Convolutions(), "w8a8", ["cuda:sm_90"])
    assert ["int8 dot products" in site.detail for site in artifact.main.module(CPU).sites] == [True, True, True, False]
