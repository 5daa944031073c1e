"""The heavy Triton kernels for Hopper beside PyTorch's, in kernel time alone. Needs no files."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from cases import triton_builders as cases
from helpers.triton_launcher import CHIPS, bind

from anychip import kernels
from anychip.core.records import replace
from anychip.kernels.sites import serves
from anychip.kernels.triton.tilings import FEW_ROWS
from anychip.weights.packing import Packing
from benchmarks import gpu, harness
from benchmarks.run import OURS, Benchmark, Rows, Run

CHIP, CALLS = CHIPS[90], 5  # the second is how many one graph holds
# Under constant load the card slows its clock, by an amount that depends on the order.
PACE = harness.Pace(7, 0, pause=0.005)


def product(rows: int, inputs: int, outputs: int, packing: Packing | None = None) -> cases.Case:
    """Its peer is cuBLAS in f16. Few rows get the kernel that a model with dynamic sizes has for them."""
    make = partial(cases.packed, packing=packing, fused=False) if packing else cases.linear
    case = make("f16", rows, inputs, outputs, dynamic=rows <= FEW_ROWS)
    site = next(each for each in kernels.bands(case.site, CHIP) if serves(each, {"rows": rows}))
    x, weight = (torch.randn(count, inputs, dtype=torch.half) for count in (rows, outputs))
    return replace(case, site=site, pytorch=partial(torch.mm, x, weight.T))


LONG = partial(cases.attention, "f16", 4, 16, 4096, 4096, 128, layout="heads", dynamic=False)
WEIGHTS = {"int4 in groups of 32": Packing("int4", 32, "bf16", zeros=True), "int8": Packing("int8")}
# By case: its row's label, and how to make each of its figures.
CASES = {
    "attention": ("Attention 4x16x4096x128", {"whole": LONG}),
    "attention-causal": ("The same, causal", {"whole": partial(LONG, causal=True)}),
    **{f"matmul-{n}": (f"Matmul {n}³", {"whole": partial(product, n, n, n)}) for n in (4096, 8192)},
    "fp8": ("fp8, 8192³", {"whole": partial(product, 8192, 8192, 8192, Packing("fp8", rounds=True))}),
    "w8a8": ("w8a8, 8192³", {"whole": partial(product, 8192, 8192, 8192, Packing("int8", rounds=True))}),
    **{
        f"{packing.element}-{inputs}": (
            f"{name}, {inputs} to {outputs}",
            {f"rows_{rows}": partial(product, rows, inputs, outputs, packing) for rows in (1, 8, 16)},
        )
        for name, packing in WEIGHTS.items()
        for inputs, outputs in ((8192, 28672), (28672, 8192))
    },
}


def on_the_device(call: Callable[[], Any]) -> harness.Contender:
    """The card times a graph of the calls, which keeps Python's launch cost out of it."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS):
            call()

    def turn(seconds: float) -> list[float]:
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # while it runs, the timed one is queued, and so does not wait for the host
        begin.record()
        graph.replay()
        end.record()
        end.synchronize()
        return [begin.elapsed_time(end) / 1e3 / CALLS]

    return turn


def measure(name: str, run: Run) -> Rows:
    (label, makers), row = CASES[name], {}
    for figure, make in makers.items():
        with torch.device("cuda"):
            case = make()
            start, result = bind(kernels.offer(case.site, CHIP), case, margin=256)
            contenders = {OURS: on_the_device(start), "PyTorch": on_the_device(case.pytorch)}
            ms = run.race(f"{name}, {figure}", contenders, PACE)
            harness.checked_error(OURS, gpu.sample(result()), gpu.sample(case.expected()), gpu.TOLERANCE)
        row[figure] = ms["PyTorch"] / ms[OURS]
    return {label: row}


BENCHMARK = Benchmark(
    CASES,
    measure,
    "Kernel",
    {"At that size": "{whole:.2f}", "1 row": "{rows_1:.2f}", "8 rows": "{rows_8:.2f}", "16 rows": "{rows_16:.2f}"},
    device="cuda",
    packages=("torch", "triton"),
)
