"""Run the Triton kernels' PTX on a GPU as IREE would, check it against PyTorch, and time both.

Needs torch, Triton and cuda-bindings, but no IREE: `PYTHONPATH=src python scripts/check_triton_kernels.py`.
"""

import ctypes
import dataclasses
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from cuda.bindings import driver

from anychip.kernels import gpu
from anychip.kernels.gpu.compiler import compile_plan
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.sites import Attention, Size
from anychip.targets.cuda import TARGETS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from host.test_gpu_kernels_cases import CASES, DTYPES, Case, attention, linear, norm

CHIPS = {target.triton.arch: target.triton for target in TARGETS}
BENCHMARKS = {
    "matmul 4096^3": partial(linear, rows=4096, inputs=4096, outputs=4096),
    "matmul 4096^3, static": partial(linear, rows=4096, inputs=4096, outputs=4096, dynamic=False),
    "attention 4x16x4096x128": lambda t: attention(t, 4, 16, 4096, 4096, 128, layout="heads"),
    "attention 4x16x4096x128, static": lambda t: attention(t, 4, 16, 4096, 4096, 128, layout="heads", dynamic=False),
    "attention 1x32x2048x128, causal": lambda t: attention(t, 1, 32, 2048, 2048, 128, causal=True),
}
for items in (32, 1):
    layer = partial(linear, rows=items * 128, bias=True)
    BENCHMARKS |= {
        f"BERT {items}x128, 768->2304": partial(layer, inputs=768, outputs=2304),
        f"BERT {items}x128, 768->768": partial(layer, inputs=768, outputs=768, residual=True),
        f"BERT {items}x128, 768->3072": partial(layer, inputs=768, outputs=3072, activation="gelu"),
        f"BERT {items}x128, 3072->768": partial(layer, inputs=3072, outputs=768, residual=True),
        f"BERT {items}x128, attention": lambda t, n=items: attention(
            t, n, 12, 128, 128, 64, layout="joined", mask="bool"
        ),
        f"BERT {items}x128, norm": partial(norm, rows=items * 128, width=768),
    }
# These are also run 2**31 elements into their buffers.
FAR = ("linear, 700 rows", "layer norm", "attention, long", "attention, causal, more queries")


def call(function, *arguments):
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__}: {status.name}")
    return results[0] if results else None


def bind(launch: Launch, case: Case, margin: int) -> tuple[Callable, Callable]:
    """A function that starts the kernel, and one that fetches its result.

    Each buffer has `margin` bytes on either side, which also set its alignment. They read as NaN, as does the result.
    """
    lengths = [case.buffers[name].nbytes for name in (*launch.inputs, "out")]
    lengths += [launch.scratch(case.sizes)] if launch.scratch else []
    blocks = [torch.full((length + 2 * margin,), 255, dtype=torch.uint8) for length in lengths]
    for name, block in zip(launch.inputs, blocks, strict=False):
        block[margin:-margin] = case.buffers[name].flatten().view(torch.uint8)

    module = call(driver.cuModuleLoadData, launch.code.text.encode() + b"\0")
    function = call(driver.cuModuleGetFunction, module, launch.name.encode())
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(driver.cuFuncSetAttribute, function, limit, launch.code.shared_memory)
    types = (ctypes.c_void_p,) * len(blocks) + (ctypes.c_uint32,) * len(launch.sizes)
    shape = (*launch.grid(case.sizes), launch.code.threads, 1, 1, launch.code.shared_memory)

    def start() -> None:
        values = (*(block.data_ptr() + margin for block in blocks), *(case.sizes[name] for name in launch.sizes))
        call(driver.cuLaunchKernel, function, *shape, torch.cuda.current_stream().cuda_stream, (values, types), 0)

    def result() -> torch.Tensor:
        if not all((block[:margin] == 255).all() and (block[-margin:] == 255).all() for block in blocks):
            raise RuntimeError("the kernel wrote outside a buffer")
        if "codes" in case.buffers:  # a second result
            case.buffers["codes"].view(-1).copy_(blocks[-1][margin:-margin].view(torch.int8))
        out = case.buffers["out"]
        return blocks[len(launch.inputs)][margin:-margin].view(out.dtype).view(out.shape)

    return start, result


def far(case: Case) -> Case:
    """The same case, behind more elements than a signed 32-bit index can reach."""
    site, sizes, buffers = case.site, dict(case.sizes), dict(case.buffers)
    if isinstance(site, Attention):
        offsets = [f"{name}_offset" for name in buffers]
        site = dataclasses.replace(site, sizes={**site.sizes, **dict.fromkeys(offsets, Size(None, 16))})
        sizes |= {name: sizes[name] + 2**31 for name in offsets}
        padding = dict.fromkeys(buffers, 2**31)
    else:
        rows = 2**31 // buffers["out"].shape[1] + 1
        sizes["rows"] += rows
        padding = {name: rows * buffers[name].shape[1] for name in ("x", "residual", "out") if name in buffers}
    for name, count in padding.items():
        buffers[name] = torch.nn.functional.pad(buffers[name].flatten(), (count, 0))
    return dataclasses.replace(case, site=site, sizes=sizes, buffers=buffers)


def every_plan(site, arch: int) -> list:
    usual = gpu.plans(site, CHIPS[arch])
    return [] if isinstance(usual, Declined) else [*usual, *gpu.other_plans(site, CHIPS[arch])]


def check(name: str, dtype: str, arch: int, choice: int, distant: bool = False) -> str | None:
    """What is wrong with one of a case's plans, if anything."""
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    near = (CASES | BENCHMARKS)[name](dtype)
    case = far(near) if distant else near
    plan = every_plan(case.site, arch)[choice]
    label = f"{name}{' (far)' * distant}, {dtype}, sm_{arch}, {plan.config}"
    try:
        if not (launch := compile_plan(plan, CHIPS[arch])):  # too large for the chip, so `offer` passes it over
            usual = choice + 1 < len(gpu.plans(case.site, CHIPS[arch]))
            return check(name, dtype, arch, choice + 1, distant) if usual else None
        start, result = bind(launch, case, margin=64)  # all the alignment that IREE promises
        start()
        out = near.buffers["out"]
        error = near.error(result().flatten()[-out.numel() :].view(out.shape))
    except Exception as failure:
        return f"{label}: {failure!r}"
    return None if error <= 1 else f"{label}: {error:.2f} times the tolerance"


def checks(archs: list[int]) -> list[tuple[str, str, int, int]]:
    """Every case's first choice, and each configuration that is only a fallback or a tuner's choice, once."""
    jobs, by_config = [], {}
    for name, make in CASES.items():
        for dtype in DTYPES:
            site = make(dtype).site
            for arch in archs:
                if every_plan(site, arch) and (
                    dtype != "f32" or arch == archs[0]
                ):  # f32 is planned alike for every chip
                    jobs.append((name, dtype, arch, 0))
                for choice, plan in enumerate(every_plan(site, arch)):
                    key = (plan.kernel, plan.config.partition(";")[0], dtype, arch)
                    if choice == 0 or key not in by_config:
                        by_config[key] = (name, dtype, arch, choice)
    return list(dict.fromkeys([*by_config.values(), *jobs]))


def microseconds(*contenders: Callable, calls: int = 5, rounds: int = 7) -> list[float]:
    """Median device time of each, interleaved. Graphs keep Python's launch cost out of it."""
    graphs = [torch.cuda.CUDAGraph() for _ in contenders]
    for graph, contender in zip(graphs, contenders, strict=True):
        contender()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                contender()
    times = [[] for _ in graphs]
    for _ in range(rounds):
        for graph, samples in zip(graphs, times, strict=True):
            begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            time.sleep(0.02)  # under constant load the card slows its clock, by an amount that depends on the order
            begin.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(begin.elapsed_time(end) * 1000 / calls)
    return [statistics.median(samples) for samples in times]


def benchmark(name: str, arch: int) -> None:
    case = BENCHMARKS[name]("f16")
    launch = gpu.offer(case.site, CHIPS[arch])
    start, _ = bind(launch, case, margin=256)  # aligned as PyTorch's tensors are
    ours, theirs = microseconds(start, case.pytorch, calls=20 if name.startswith("BERT") else 5)
    print(f"{name:34}{ours:8.1f} us   PyTorch {theirs:7.1f} us   {ours / theirs:.2f}x   {launch.config}", flush=True)


def main() -> int:
    major, minor = torch.cuda.get_device_capability()
    archs = [80, 90] if (major, minor) == (9, 0) else [80]
    print(torch.cuda.get_device_name(), flush=True)
    jobs = [(name, "f16", archs[-1], 0) for name in BENCHMARKS] + checks(archs)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        answers = [pool.submit(check, *job) for job in jobs]
        failures = sum(report(answer.result()) for answer in answers)
    print(f"{len(jobs) - failures} of {len(jobs)} checks passed", flush=True)
    torch.set_default_device("cuda")
    for name in BENCHMARKS:
        benchmark(name, archs[-1])
    far_failures = sum(report(check(name, "f16", archs[-1], 0, distant=True)) for name in FAR)
    print(f"{len(FAR) - far_failures} of {len(FAR)} checks past 2**31 elements passed")
    return 1 if failures or far_failures else 0


def report(failure: str | None) -> bool:
    if failure:
        print("FAILED", failure, flush=True)
    return bool(failure)


if __name__ == "__main__":
    sys.exit(main())
