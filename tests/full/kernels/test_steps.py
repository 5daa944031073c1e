"""Paged attention and the ops along runs: vector kernels, shaders and traced definitions. Triton has its cases."""

import pytest
import torch
from cases.step_ops import assert_every_form
from helpers.harness import CPU

from anychip.frontend.capture import capture
from anychip.frontend.subject import Axis, Subject
from anychip.kernels.launch import Declined
from anychip.lowering import pipeline
from anychip.lowering.iree.driver import compile_module
from anychip.ops.causal_convolution import CAUSAL_CONVOLUTION
from anychip.ops.gated_delta_rule import GATED_DELTA_RULE
from anychip.ops.paged_attention import PAGED_ATTENTION
from anychip.targets import TARGETS


def test_vector():
    assert_every_form(CPU, torch.float32)


def test_narrower_vectors_in_16_bits():
    assert_every_form("cpu:x86-64-v3" if "x86" in CPU else CPU, torch.float16)


@pytest.mark.usefixtures("vulkan")
def test_shader():
    """tests/matrices has them in 16 bits."""
    assert_every_form("vulkan", torch.float32)


def test_without_kernels(monkeypatch):
    for operator in PAGED_ATTENTION, GATED_DELTA_RULE, CAUSAL_CONVOLUTION:
        monkeypatch.setattr(type(operator), "requests", lambda *_: iter([Declined("it is being tested without")]))
    assert_every_form(CPU, torch.float32, has_kernels=False)


@pytest.mark.parametrize("target", ["vulkan", "cuda:sm_90"])
def test_donated_states_are_updated_in_place_by_a_launch_plan(target):
    class Layer(torch.nn.Module):
        def forward(self, x, weight, g, runs, saves, inputs, matrices):
            inputs, y = CAUSAL_CONVOLUTION.torch_op(x, weight, None, inputs, runs, saves, "silu")
            matrices, out = GATED_DELTA_RULE.torch_op(*y.unflatten(1, (6, 8)).chunk(3, 1), g, g, matrices, runs, saves)
            return out, inputs, matrices

    floats = [torch.zeros(shape) for shape in ((9, 48), (48, 4), (9, 2), (5, 3, 48), (5, 2, 8, 8))]
    example = *floats[:3], torch.zeros(7, 3).int(), torch.zeros(9).int(), *floats[3:]
    axes = [name and {0: Axis(name)} for name in ("tokens", None, "tokens", "runs", "tokens", "slots", "slots")]
    program = capture(Subject("layer", Layer(), example, {}, tuple(axes), donated=2, trusted=True)).program
    module = compile_module(pipeline.lower(pipeline.optimise(program, pipeline.SHARED), TARGETS[target]), None).module
    assert all(site.kernel for site in module.sites) and module.plan_version and not module.no_plan
