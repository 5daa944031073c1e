"""A two-layer LSTM with seeded weights: on the CPU beside ONNX Runtime and OpenVINO, and on a card beside cuDNN."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from cases import suites

import anychip
from benchmarks import calls, gpu, harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run
from benchmarks.workloads import Workload

LENGTH, TOLERANCES = 100, {"f32": 1e-4, "f16": 1e-2}
SIZES = {f"{hidden}x{batch}": (hidden, batch) for hidden in (256, 512) for batch in (1, 32)}


class Model(torch.nn.Module):
    def __init__(self, hidden: int):
        super().__init__()
        self.lstm = torch.nn.LSTM(hidden, hidden, 2)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"y": self.lstm(x)[0]}


def make(hidden: int, batch: int) -> Workload:
    torch.manual_seed(0)
    return Workload(Model(hidden).eval(), {"x": torch.randn(LENGTH, batch, hidden)}, "y")


def build(hidden: int, dtype: str, targets: str) -> anychip.Artifact:
    """One file serves every length and batch."""
    workload, axes = make(hidden, 2), {0: torch.export.Dim("length"), 1: torch.export.Dim("batch")}
    return anychip.compile(workload.model, (workload.inputs["x"],), None, (axes,), targets, dtype)


def files(dtype: str, case: str, options: argparse.Namespace) -> dict[str, File]:
    hidden, _ = SIZES[case]
    return {f"lstm-{hidden}.{dtype}": File(partial(build, hidden, dtype, options.targets))}


def label(case: str) -> str:
    return "{} units, batch of {}".format(*SIZES[case])


@torch.no_grad()
def measure_cpu(case: str, run: Run) -> Rows:
    options, workload, (file,) = run.options, make(*SIZES[case]), run.paths
    workers = run.start(file, calls.forward, options.device, options.threads, workload.arrays, workload.output)
    others: dict[str, Callable[[], np.ndarray]] = {}
    if options.peers:
        from benchmarks.cpu_peers import Peers

        peers = Peers(workload, options.files / "peers" / f"lstm-{case}", options.threads)
        others = {"onnx": peers.onnx_runtime(), "openvino": peers.openvino("f32")}
    for who, call in ({who: worker.call for who, worker in workers.items()} | others).items():
        harness.checked_error(who, call(), workload.eager(), TOLERANCES["f32"])
    contenders = {who: worker.timed() for who, worker in workers.items()}
    ms = run.race(label(case), contenders | {who: harness.timed(call) for who, call in others.items()}, harness.CPU)
    row = {who: ms[who] / ms[OURS] for who in others}
    return {label(case): row | {"faster": min(row.values())}} if row else {}


def caller(path: Path, case: str, dtype: str, device: str) -> Callable[[], object]:
    x = make(*SIZES[case]).inputs["x"].to(suites.place(device), suites.NARROW.get(dtype))
    return partial(anychip.load(path, device, check=False), x)


@torch.no_grad()
def measure_gpu(dtype: str, case: str, run: Run) -> Rows:
    """The error is against PyTorch on the CPU. cuDNN does not get TF32, since anychip keeps all of f32's bits."""
    workload, device, (file,) = make(*SIZES[case]), run.options.device, run.paths
    workers, expected = run.start(file, caller, case, dtype, device), gpu.sample(workload.model(**workload.inputs))
    found = {who: worker.call(then=gpu.sample) for who, worker in workers.items()}
    contenders = {who: worker.timed() for who, worker in workers.items()}
    if run.options.peers:
        torch.backends.cudnn.allow_tf32, there = False, (suites.place(device), suites.NARROW.get(dtype))
        peer = partial(workload.model.to(*there), workload.inputs["x"].to(*there))
        found["cuDNN"], contenders["cuDNN"] = gpu.sample(peer()), harness.timed(peer)
    errors = {who: harness.checked_error(who, x, expected, TOLERANCES[dtype]) for who, x in found.items()}
    ms = run.race(label(case), contenders, harness.GPU)
    row = {"ms": ms[OURS], "error": errors[OURS]}
    return {label(case): row | ({"ratio": ms["cuDNN"] / ms[OURS]} if run.options.peers else {})}


CPU = Benchmark(
    SIZES,
    measure_cpu,
    "Two layers, 100 steps",
    {"ONNX Runtime": "{onnx:.2f}", "OpenVINO": "{openvino:.2f}", "the faster": "{faster:.2f}"},
    partial(files, "f32"),
    packages=("onnxruntime", "openvino"),
    mean=True,
)
GPU, GPU_F32 = (
    Benchmark(
        SIZES,
        partial(measure_gpu, dtype),
        "Two layers, 100 steps",
        {"anychip, ms": "{ms:#.3g}", "cuDNN": "{ratio:.2f}", "Error": "{error:.1e}"},
        partial(files, dtype),
        device="cuda",
        packages=("torch", "triton"),
    )
    for dtype in ("f16", "f32")
)
