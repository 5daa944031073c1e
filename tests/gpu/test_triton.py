"""Every configuration of the Triton kernels agrees with PyTorch in f64. These tests need no files."""

import os
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
from cases import triton_builders as cases
from cases import triton_gemv, triton_step_kernels
from helpers.triton_launcher import CHIPS, bind

from anychip.core.records import replace
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Attention, Size
from anychip.kernels.triton import planner
from anychip.kernels.triton.compiler import compile_plan

pytestmark = pytest.mark.backends("cuda")

EVERY_CASE = triton_step_kernels.EVERY_CASE | triton_gemv.CASES
# These are also run 2**31 elements into their buffers.
FAR = ("linear, 700 rows", "layer norm", "attention, long", "attention, causal, more queries")
# Triton's interpreter cannot run Gluon, so those kernels get these in every configuration.
THOROUGH = ("linear, long", "linear, gated", "linear, transposed", "convolution, pointwise", "attention")
THOROUGH += ("attention, one query and key", "attention, huge scores", "attention, many heads, causal")
THOROUGH += ("convolution", "convolution, strided boxes", "convolution, one line", "convolution, long")
THOROUGH += ("fp8 products, gated",)

# And every kernel gets these, since a race shows only on a full card.
BUSY = ("int4, long", "int8, long", "fp8, long", "fp8 products, long")


def far(case: cases.Case) -> cases.Case:
    """The same case, behind more elements than a signed 32-bit index can reach."""
    site, sizes, buffers = case.site, dict(case.sizes), dict(case.buffers)
    if isinstance(site, Attention):
        offsets = [f"{name}_offset" for name in buffers]
        site = replace(site, sizes={**site.sizes, **dict.fromkeys(offsets, Size(None, 16))})
        sizes |= {name: sizes[name] + 2**31 for name in offsets}
        padding = dict.fromkeys(buffers, 2**31)
    else:
        rows = 2**31 // buffers["out"].shape[1] + 1
        sizes["rows"] += rows
        padding = {name: rows * buffers[name].shape[1] for name in ("x", "residual", "out") if name in buffers}
    for name, count in padding.items():
        buffers[name] = torch.nn.functional.pad(buffers[name].flatten(), (count, 0))
    return replace(case, site=site, sizes=sizes, buffers=buffers)


@pytest.fixture(scope="module")
def archs():
    """From nvidia-smi, since this process must not start CUDA."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return [80, 90] if "9.0" in subprocess.check_output(query, text=True) else [80]


@pytest.fixture(scope="module")
def choices(archs):
    """By case and type: its first plan, and each configuration of a kernel for which it is the first case."""
    found, seen = defaultdict(list), set()
    for name, make in EVERY_CASE.items():
        for dtype in cases.DTYPES:
            site = make(dtype).site
            for arch in archs:
                plans = planner.plans(site, CHIPS[arch])
                for choice, plan in enumerate([] if isinstance(plans, Declined) else plans):
                    key = (plan.kernel, plan.config, dtype, arch)
                    thorough = name in BUSY or (plan.in_gluon and name in THOROUGH)
                    if key not in seen or (arch == archs[-1] and (thorough or not choice)):
                        found[name, dtype].append((arch, choice))
                    seen.add(key)
    return found


def error(name, dtype, arch, choice, moved=lambda case: case):
    """A plan's name, and its error as a share of the tolerance. If it does not fit the chip, the next is taken."""
    torch.manual_seed(0)
    near = EVERY_CASE[name](dtype)
    case, chip = moved(near), CHIPS[arch]
    launch = next(filter(None, (compile_plan(plan, chip) for plan in planner.plans(case.site, chip)[choice:])))
    print(label := f"sm_{arch}, {launch.config}", flush=True)  # in case it faults
    start, result = bind(launch, case, margin=64)  # all the alignment that IREE promises
    start()
    out = near.buffers["out"]
    return label, near.error(result().flatten()[-out.numel() :].view(out.shape).to(out.device))


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("name", EVERY_CASE)
def test_configurations(name, dtype, archs, choices):
    errors = [error(name, dtype, *each) for each in choices[name, dtype]]
    assert errors or isinstance(planner.plans(EVERY_CASE[name](dtype).site, CHIPS[archs[-1]]), Declined)
    assert not [(label, share) for label, share in errors if not share <= 1]


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("inputs", [8, 32, 128, 192, 256, 1024, 16384])
def test_split_products_are_as_accurate_as_cublas(inputs, positive, archs):
    """Tensor cores truncate as they add, which shows most in a sum of positive terms."""
    torch.set_default_device("cuda")
    case, chip = cases.linear("f32", 4096, inputs, 1024), CHIPS[archs[-1]]
    for name in ("x", "weight") if positive else ():
        case.buffers[name].abs_()
    start, result = bind(compile_plan(planner.plans(case.site, chip)[0], chip), case, margin=64)
    start()
    ours, theirs = ((x - case.expected()).norm() / case.expected().norm() for x in (result(), case.pytorch()))
    print(f"{ours:.2e} against {theirs:.2e}")
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize("name", FAR)
def test_past_32_bit_indices(name, archs):
    torch.set_default_device("cuda")
    assert error(name, "f16", archs[-1], 0, far)[1] <= 1


@pytest.mark.large
@pytest.mark.patience(6)
def test_no_access_is_outside_a_buffer():
    """`test_configurations` again, under compute-sanitizer."""
    tool = ["compute-sanitizer", "--error-exitcode=1", "--target-processes=all", "--print-limit=10"]
    tool.append("--launch-timeout=0")  # the first use of CUDA comes later than it would wait for
    tool.append("--report-api-errors=no")  # cuda-bindings asks the driver for functions that it may not have
    tests = ["-m", "pytest", f"{__file__}::test_configurations", "-q", "--numprocesses=auto", "--dist=worksteal"]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    exact = inherited | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "EXACT_BUFFERS": "1"}
    assert subprocess.run([*tool, sys.executable, *tests], env=exact).returncode == 0
