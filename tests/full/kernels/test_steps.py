"""Paged attention and the ops along runs: their vector kernels, shaders and traced definitions. Triton has its cases."""

import pytest
import torch
from cases import step_ops
from helpers.harness import CPU, Lambda, assert_same

import anychip
from anychip.kernels.launch import Declined
from anychip.ops.causal_convolution import CAUSAL_CONVOLUTION
from anychip.ops.gated_delta_rule import GATED_DELTA_RULE
from anychip.ops.paged_attention import PAGED_ATTENTION

OPERATORS = PAGED_ATTENTION, GATED_DELTA_RULE, CAUSAL_CONVOLUTION


def assert_every_form(target, dtype, has_kernels=True):
    torch.manual_seed(0)
    forms, unwritten = step_ops.ATTENTIONS.values(), torch.nan if has_kernels else 0.0
    calls = [(PAGED_ATTENTION, step_ops.attention_operands(form, dtype, unwritten)) for form in forms]
    calls += [step_ops.recurrent_operands(name, dtype) for name in step_ops.RECURRENT]
    ops, given = [operator.torch_op for operator, _ in calls], [operands[:2] for _, operands in calls]

    def run(given):
        """The other operands are constants, since the check would make up indices that are out of range."""
        return [op(*first, *operands[2:]) for op, first, (_, operands) in zip(ops, given, calls, strict=True)]

    example = [tuple(x.nan_to_num() for x in pair) for pair in given]
    artifact = anychip.compile(Lambda(run), (example,), targets=target)
    assert {bool(site.kernel) for module in artifact.main.modules for site in module.sites} == {has_kernels}
    for (operator, operands), found in zip(calls, anychip.load(artifact)(given), strict=True):
        if operator is PAGED_ATTENTION:
            assert_same(found, step_ops.attended(*operands).to(dtype))
        else:
            states, out = step_ops.exact(operator, operands)
            assert_same(found, (states.to(torch.float32 if operator is GATED_DELTA_RULE else dtype), out.to(dtype)))


def test_vector():
    assert_every_form(CPU, torch.float32)


def test_narrower_vectors_in_16_bits():
    assert_every_form("cpu:x86-64-v3" if "x86" in CPU else CPU, torch.float16)


@pytest.mark.usefixtures("vulkan")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_shader(dtype):
    assert_every_form("vulkan", dtype)


def test_without_kernels(monkeypatch):
    for operator in OPERATORS:
        monkeypatch.setattr(type(operator), "requests", lambda *_: iter([Declined("it is being tested without")]))
    assert_every_form(CPU, torch.float32, has_kernels=False)
