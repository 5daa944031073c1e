"""Time the heavy Triton kernels beside PyTorch's, in kernel time alone. Needs what `check_triton_kernels.py` needs.

PYTHONPATH=src python scripts/time_triton_kernels.py [PART OF A NAME ...] [--every-configuration]
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from triton_launcher import CHIPS, bind, cases

from anychip import kernels
from anychip.core.dtypes import to_torch
from anychip.kernels.sites import Linear, Size, serves
from anychip.kernels.triton import planner
from anychip.kernels.triton.compiler import compile_plan
from anychip.kernels.triton.tilings import FEW_ROWS
from anychip.tuning.operands import operands
from anychip.weights.packing import Packing

CHIP = CHIPS[90]


def product(rows: int, inputs: int, outputs: int, packing: Packing | None = None) -> cases.Case:
    """Its peer is cuBLAS in f16. Few rows get the kernel that a model with dynamic sizes has for them."""
    site = Linear("f16", {"rows": Size(rows if rows > FEW_ROWS else None)}, inputs, outputs, packing=packing)
    site = next(each for each in kernels.bands(site, CHIP) if serves(each, {"rows": rows}))
    buffers = {name: to_torch(array) for name, array in operands(site, {"rows": rows}).items()}
    x, weight = (torch.randn(count, inputs, dtype=torch.half) for count in (rows, outputs))
    return cases.Case(site, {"rows": rows}, buffers | {"out": buffers["result"]}, None, partial(torch.mm, x, weight.T))


LONG = partial(cases.attention, "f16", 4, 16, 4096, 4096, 128, layout="heads", dynamic=False)
WEIGHTS = {"int4": Packing("int4", 32, "bf16", zeros=True), "int8": Packing("int8")}
BENCHMARKS = {
    "attention 4x16x4096x128": LONG,
    "attention 4x16x4096x128, causal": partial(LONG, causal=True),
    **{f"matmul {n}^3": partial(product, n, n, n) for n in (4096, 8192)},
    "fp8 8192^3": partial(product, 8192, 8192, 8192, Packing("fp8", rounds=True)),
    "w8a8 8192^3": partial(product, 8192, 8192, 8192, Packing("int8", rounds=True)),
    **{
        f"{name} {rows}x{inputs}->{outputs}": partial(product, rows, inputs, outputs, packing)
        for name, packing in WEIGHTS.items()
        for inputs, outputs in ((8192, 28672), (28672, 8192))
        for rows in (1, 8, 16)
    },
}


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
            time.sleep(0.005)  # under constant load the card slows its clock, by an amount that depends on the order
            graph.replay()  # while it runs, the timed one is queued, and so does not wait for the host
            begin.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(begin.elapsed_time(end) * 1000 / calls)
    return [statistics.median(samples) for samples in times]


def build(site, choice: int):
    return compile_plan(planner.plans(site, CHIP)[choice], CHIP)


def launch_of(site, choice: int) -> tuple:
    launch = build(site, choice)
    return launch and launch.config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--every-configuration", action="store_true")
    options = parser.parse_args()
    with multiprocessing.get_context("fork").Pool() as pool:
        torch.set_default_device("cuda")
        print(torch.cuda.get_device_name(), flush=True)
        for name in (name for name in BENCHMARKS if any(part in name for part in options.names)):
            case = BENCHMARKS[name]()
            if options.every_configuration:
                choices = [(case.site, choice) for choice in range(len(planner.plans(case.site, CHIP)) - 1)]
                pool.starmap(launch_of, choices, 1)  # which fills Triton's cache
                launches = [launch for choice in choices if (launch := build(*choice))]
            else:
                launches = [kernels.offer(case.site, CHIP)]
            case.buffers = {name: buffer.cuda() for name, buffer in case.buffers.items()}
            theirs, *ours = microseconds(case.pytorch, *(bind(launch, case, margin=256)[0] for launch in launches))
            for us, config in sorted(zip(ours, (launch.config for launch in launches), strict=True)):
                print(
                    f"{name:32}{us:8.1f} us   PyTorch {theirs:7.1f} us, {theirs / us:.2f}x ours   {config}", flush=True
                )


if __name__ == "__main__":
    main()
