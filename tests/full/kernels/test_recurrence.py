"""The vector kernel and the shader of the recurrence, against its definition in f64. Triton's has its cases."""

import pytest
import torch
from cases.recurrences import FORMS, exact, operands, settings
from helpers.harness import CPU, Lambda, assert_same

import anychip
from anychip.ops.recurrence import RECURRENCE


def assert_every_form(target, dtype):
    op, given = RECURRENCE.torch_op, {name: operands(name, dtype) for name in FORMS}

    def run(given):
        return [op(*tensors.values(), *settings(name)) for name, tensors in given.items()]

    artifact = anychip.compile(Lambda(run), (given,), targets=target)
    assert all(site.kernel for module in artifact.main.modules for site in module.sites)
    assert not any(module.notes for module in artifact.main.modules)
    for (name, tensors), found in zip(given.items(), anychip.load(artifact)(given), strict=True):
        out, last = exact(name, tensors)
        assert_same(found, (out.to(dtype), last.float()))


def test_vector():
    assert_every_form(CPU, torch.float32)


def test_narrower_vectors_in_16_bits():
    assert_every_form("cpu:x86-64-v3" if "x86" in CPU else CPU, torch.float16)


@pytest.mark.usefixtures("vulkan")
def test_shader():
    assert_every_form("vulkan", torch.float32)
