"""The Triton kernels agree with PyTorch in f64 on an AMD GPU. These tests need no files."""

import pytest
import torch
from cases.triton_builders import DTYPES
from cases.triton_step_kernels import EVERY_CASE
from helpers import hip_launcher
from helpers.amd_assembly import divergent_matrix_instructions

from anychip import kernels
from anychip.kernels.launch import Declined
from anychip.kernels.triton import hsaco, planner
from anychip.kernels.triton.compiler import compile_plan
from anychip.targets import TARGETS
from anychip.targets.rocm import hip

pytestmark = [pytest.mark.backends("rocm"), pytest.mark.parametrize("dtype", DTYPES)]

LARGE = ("linear, long", "convolution, long", "int4, long", "int8, long", "fp8, long")
# Between them, the plans of these have every tiling.
THOROUGH = ("linear", "linear, odd inputs", "int4", "int4, 13 rows", "int8 products", "convolution", "attention")
THOROUGH += ("attention, grouped", "attention, large heads", "attention, few queries, heads of 64")
THOROUGH += ("paged attention, parts", "paged attention, spans, many spans")


def selected_chip(device):
    hip.select(ordinal := int(device.partition(":")[2] or 0))
    return TARGETS[f"rocm:{hip.chip(ordinal)}"].triton


def made(name, dtype, chip):
    torch.manual_seed(0)
    return EVERY_CASE[name](dtype, **{"chip": chip} if name.startswith("paged attention") else {})


def assert_right(launch, case):
    print(launch.config, flush=True)  # in case it faults
    assert not divergent_matrix_instructions(launch.code.text)
    assert case.error(hip_launcher.run(launch, case)) <= 1


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.large] * (n in LARGE)) for n in EVERY_CASE])
def test_the_default_configuration(name, dtype, device):
    case = made(name, dtype, chip := selected_chip(device))
    launch = kernels.offer(case.site, chip)
    if name.startswith("fp8 products"):
        assert launch == Declined("the kernel for fp8 products needs sm_90")
    else:
        assert not hsaco.spilled_registers(launch.code)
        assert_right(launch, case)


@pytest.mark.parametrize("name", THOROUGH)
def test_every_configuration_that_fits(name, dtype, device):
    chip = selected_chip(device)
    launches = filter(None, (compile_plan(plan, chip) for plan in planner.plans(made(name, dtype, chip).site, chip)))
    fitting = [launch for launch in launches if not hsaco.spilled_registers(launch.code)]
    assert fitting
    for launch in fitting:
        assert_right(launch, made(name, dtype, chip))
