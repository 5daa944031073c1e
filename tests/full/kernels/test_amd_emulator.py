"""Kernels give PyTorch's answers on the emulated AMD GPUs, and the emulator catches faults that are planted in them."""

import ctypes
import re

import pytest
from cases.triton_step_kernels import EVERY_CASE
from helpers import amd_emulator, hip_launcher

from anychip import kernels
from anychip.core.records import replace
from anychip.kernels.triton import compiler, hsaco
from anychip.targets import TARGETS
from anychip.targets.rocm import hip

CHIPS = ["gfx942", "gfx1100"]


@pytest.fixture(autouse=True)
def emulator(pytestconfig, monkeypatch):
    """For our own calls to HIP alone. IREE must not find it, or other tests' `device="auto"` would."""
    monkeypatch.setenv("EMULATED_CHIPS", ",".join(CHIPS))
    library = ctypes.CDLL(amd_emulator.built(pytestconfig) / "libamdhip64.so")
    monkeypatch.setattr(hip, "_library", lambda: library)


def error(name, dtype, chip, edit=None):
    """As a share of the tolerance. `edit` is a pattern in the assembly, and what replaces it."""
    case, triton = EVERY_CASE[name](dtype), TARGETS[f"rocm:{chip}"].triton
    launch = kernels.offer(case.site, triton)
    if edit:
        from triton.backends.amd.compiler import HIPBackend, HIPOptions

        text, found = re.subn(*edit, launch.code.text)
        assert found
        launch = replace(launch, code=replace(launch.code, data=HIPBackend.make_hsaco(text, {}, HIPOptions(arch=chip))))
    with hip.selected(CHIPS.index(chip)):
        return case.error(hip_launcher.run(launch, case))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("linear, gelu", "f16"),
        ("convolution, pointwise", "f32"),
        ("depthwise", "f16"),
        ("int4", "bf16"),
        ("int8 products", "f32"),
        ("layer norm", "f32"),
        ("attention, grouped", "f32"),
        ("paged attention, parts", "f16"),
        ("paged attention, spans, window and cap", "f32"),
        ("paged attention in fp8, parts", "bf16"),
        ("page store in fp8", "f16"),
        ("recurrence, lstm, tails", "f16"),
        ("recurrence, gru", "f32"),
        ("sampling, few tokens", "f32"),
    ],
)
def test_a_kernel_is_right(name, dtype, chip):
    assert error(name, dtype, chip) <= 1


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "edit",
    [("v_rsq_f32", "v_sqrt_f32"), (r"\ts_barrier", "\ts_nop 0"), (r"\tds_(write|store)\w+ .*", "")],
    ids=["a wrong instruction", "no barriers", "a read of what was never written"],
)
def test_a_planted_fault_gives_a_wrong_result(edit, chip):
    assert error("layer norm", "f32", chip, edit) > 1


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            (r"(\t(global|buffer)_store.*?)( offset:\d+)?\n", r"\1 offset:4092\n"),
            "a stray access .* an allocation of 21504",
        ),
        ((r"(group_segment_fixed_size) \d+", r"\1 4"), "a stray access .* in shared memory"),
        (("v_rsq_f32", "v_cvt_off_f32_i4"), "is not emulated"),
    ],
    ids=["past a buffer", "past shared memory", "an unknown instruction"],
)
def test_a_planted_fault_stops_the_kernel(edit, message, chip):
    with pytest.raises(RuntimeError, match=message):
        error("layer norm", "f32", chip, edit)


def test_a_product_in_a_divergent_branch_stops_the_kernel(monkeypatch):
    monkeypatch.setattr(hsaco, "pin_products", lambda source: source)
    monkeypatch.setattr(compiler, "_compile", compiler._compile.__wrapped__)
    with pytest.raises(RuntimeError, match="some lanes are off"):
        error("attention, few queries, heads of 64", "f16", "gfx1100")
