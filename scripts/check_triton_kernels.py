"""Run every configuration of the Triton kernels on a GPU, against PyTorch in f64.

Needs torch, Triton and cuda-bindings, but no IREE:

PYTHONPATH=src python scripts/check_triton_kernels.py
PYTHONPATH=src python scripts/check_triton_kernels.py --sanitize   # then again, under compute-sanitizer
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from triton_launcher import CHIPS, EVERY_CASE, bind, cases

from anychip.core.records import replace
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Attention, Size
from anychip.kernels.triton import planner
from anychip.kernels.triton.compiler import compile_plan

# These are also run 2**31 elements into their buffers.
FAR = ("linear, 700 rows", "layer norm", "attention, long", "attention, causal, more queries")
# Triton's interpreter cannot run Gluon, so those kernels get these in every configuration.
THOROUGH = ("linear, long", "linear, gated", "linear, transposed", "convolution, pointwise", "attention")
THOROUGH += ("attention, one query and key", "attention, huge scores", "attention, many heads, causal")

BUSY = ("int4, long", "int8, long", "fp8, long")  # and every kernel gets these, since a race shows only on a full card


class Job(NamedTuple):
    name: str
    dtype: str
    arch: int
    choice: int
    distant: bool = False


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


def check(job: Job) -> str | None:
    """What is wrong with one of a case's plans, if anything. One that does not fit the chip is passed over."""
    torch.set_default_device("cuda" if job.distant else "cpu")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    near = EVERY_CASE[job.name](job.dtype)
    case = far(near) if job.distant else near
    plan = planner.plans(case.site, CHIPS[job.arch])[job.choice]
    label = f"{job.name}{' (far)' * job.distant}, {job.dtype}, sm_{job.arch}, {plan.config}"
    try:
        if not (launch := compile_plan(plan, CHIPS[job.arch])):
            return check(job._replace(choice=job.choice + 1))
        start, result = bind(launch, case, margin=64)  # all the alignment that IREE promises
        start()
        out = near.buffers["out"]
        error = near.error(result().flatten()[-out.numel() :].view(out.shape).to(out.device))
    except Exception as failure:
        return f"{label}: {failure!r}"[:300]
    return None if error <= 1 else f"{label}: {error:.2f} times the tolerance"


def jobs(archs: list[int]) -> list[Job]:
    """Every case's first choice, and every configuration of each kernel on the first case that offers it."""
    found, seen = [], set()
    for name, make in EVERY_CASE.items():
        for dtype in cases.DTYPES:
            site = make(dtype).site
            for arch in archs:
                plans = planner.plans(site, CHIPS[arch])
                for choice, plan in enumerate([] if isinstance(plans, Declined) else plans):
                    key = (plan.kernel, plan.config, dtype, arch)
                    thorough = name in BUSY or (plan.in_gluon and name in THOROUGH)
                    if key not in seen or (arch == archs[-1] and (thorough or not choice)):
                        found.append(Job(name, dtype, arch, choice))
                    seen.add(key)
    return found


def run(work: list[Job]) -> int:
    """The number of failures. After a fault a process is of no more use, so it is replaced."""
    failures, context = 0, multiprocessing.get_context("fork")
    while work:
        with ProcessPoolExecutor(mp_context=context) as pool:
            answers, work = pool.map(check_unless_broken, work), []
            for answer in filter(None, answers):
                if isinstance(answer, Job):
                    work.append(answer)
                else:
                    print("FAILED", answer, flush=True)
                    failures += 1
    return failures


def check_unless_broken(job: Job) -> Job | str | None:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if torch.cuda.is_initialized():
            return job
        raise
    return check(job)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sanitize", action="store_true", help="look for accesses outside a buffer")
    parser.add_argument("--only", default="", help="a part of the names of cases")
    options = parser.parse_args()
    if options.sanitize:
        tool = ["compute-sanitizer", "--error-exitcode=1", "--target-processes=all", "--print-limit=10"]
        tool.append("--launch-timeout=0")  # the first use of CUDA comes later than it would wait for
        tool.append("--report-api-errors=no")  # cuda-bindings asks the driver for functions that it may not have
        exact = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "EXACT_BUFFERS": "1"}
        return subprocess.run([*tool, sys.executable, __file__, "--only", options.only], env=exact).returncode
    capability = subprocess.check_output(
        ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"], text=True
    )
    print(capability, end="", flush=True)
    archs = [80, 90] if "9.0" in capability else [80]
    work = [job for job in jobs(archs) if options.only in job.name]
    distant = [] if "EXACT_BUFFERS" in os.environ else [name for name in FAR if options.only in name]
    failures = run(work) + sum(run([Job(name, "f16", archs[-1], 0, True)]) for name in distant)
    print(f"{len(work) + len(distant) - failures} of {len(work) + len(distant)} checks passed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
