"""Models on the CPU, beside ONNX Runtime, OpenVINO and PyTorch: in floats, and in int8."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import anychip
from benchmarks import calls, harness, workloads
from benchmarks.checkout import File
from benchmarks.run import BASELINE, OURS, Benchmark, Rows, Run

TOLERANCE = 1e-4  # in f32. A peer may be 100 times as far off, and a narrower type only has to resemble the result.
FUSED = ", transformer optimiser"


def build(case: str, kind: str, targets: str) -> anychip.Artifact:
    """With the default flags, and so with dynamic shapes, unless `kind` is "exact"."""
    workload, options = workloads.make(case), {"dtype": "bf16" if kind == "bf16" else "f32"}
    if kind == "exact":
        options["shapes"] = {name: array.shape for name, array in workload.arrays.items()}
    elif kind == "int8":
        options |= {"quantize": "w8a8", "calibration": [workload.arrays]}
    return anychip.compile(workload.model, targets=targets, generate=False, **options)


def file(case: str, kind: str, options: argparse.Namespace) -> dict[str, File]:
    """One file serves all the sizes of a model, unless it is made for one."""
    if kind in ("f32", "bf16"):
        case = next(name for name in workloads.WORKLOADS if name.rpartition("-")[0] == case.rpartition("-")[0])
    return {f"{case}.{kind}": File(partial(build, case, kind, options.targets), baseline=kind in ("f32", "int8"))}


def float_files(case: str, options: argparse.Namespace) -> dict[str, File]:
    others = file(case, "bf16", options) | file(case, "exact", options) if options.peers else {}
    return file(case, "f32", options) | others


def int8_files(case: str, options: argparse.Namespace) -> dict[str, File]:
    return file(case, "f32", options) | file(case, "int8", options)


@torch.no_grad()
def race(case: str, run: Run, int8: bool) -> tuple[dict[str, float], dict[str, float], workloads.Workload]:
    """Each contender's milliseconds and its error. ONNX Runtime counts at the better of its two graphs."""
    options, workload, contenders = run.options, workloads.make(case), {}
    torch.set_num_threads(options.threads)
    results: dict[str, Callable[[], np.ndarray]] = {}
    for name in run.paths:
        suffix = f" {name.rpartition('.')[2]}".removesuffix(" f32")
        workers = run.start(name, calls.forward, options.device, options.threads, workload.arrays, workload.output)
        for who, worker in workers.items():
            results[who + suffix], contenders[who + suffix] = worker.call, worker.timed()
    if options.peers:
        from benchmarks.cpu_peers import Peers

        peers = Peers(workload, options.files / "peers" / case, options.threads).entrants(int8, FUSED)
        results, contenders = results | peers, contenders | {name: harness.timed(x) for name, x in peers.items()}
    expected, errors = workload.eager(), {}
    for name, result in results.items():
        wide = TOLERANCE * (1 if name.startswith((OURS, BASELINE)) else 100)
        errors[name] = harness.checked_error(
            name, result(), expected, 0.6 if "bf16" in name or "int8" in name else wide
        )
    ms = dict(run.race(case, contenders, harness.CPU))
    for name in [name for name in ms if name.endswith(FUSED)]:
        ms[name.removesuffix(FUSED)] = min(ms[name.removesuffix(FUSED)], ms.pop(name))
    return ms, errors, workload


@torch.no_grad()
def operations(workload: workloads.Workload) -> int:
    """Of the products and convolutions as PyTorch defines them, whatever a contender manages to skip."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        workload.eager()
    return counter.get_total_flops()


def measure_floats(case: str, run: Run) -> Rows:
    ms, errors, workload = race(case, run, int8=False)
    if not run.options.peers:
        return {}
    from benchmarks.peak import peak

    peers = {"onnx": "ONNX Runtime", "openvino": "OpenVINO", "inductor": "torch.compile", "eager": "PyTorch eager"}
    row = {key: ms[name] / ms[OURS] for key, name in peers.items()}
    row["faster"] = min(row["onnx"], row["openvino"])
    row["peak"] = operations(workload) / ms[OURS] * 1e3 / peak(run.options.threads)
    row["bf16"] = ms["OpenVINO bf16"] / ms["anychip bf16"]
    row["bf16_error"] = errors["anychip bf16"] / errors["OpenVINO bf16"]
    return {case: row | {"exact": ms[OURS] / ms["anychip exact"]}}


def measure_int8(case: str, run: Run) -> Rows:
    ms, errors, _ = race(case, run, int8=True)
    row = {"f32": ms[OURS] / ms["anychip int8"]}
    for key, name in {"onnx": "ONNX Runtime int8", "openvino": "OpenVINO int8"}.items() if run.options.peers else ():
        row |= {key: ms[name] / ms["anychip int8"], f"{key}_error": errors["anychip int8"] / errors[name]}
    return {case: row}


FLOAT = Benchmark(
    workloads.WORKLOADS,
    measure_floats,
    "Model",
    {
        "ONNX Runtime": "{onnx:.2f}",
        "OpenVINO": "{openvino:.2f}",
        "torch.compile": "{inductor:.2f}",
        "PyTorch eager": "{eager:.2f}",
        "the faster of the first two": "{faster:.2f}",
        "share of the FMA peak": "{peak:.2f}",
        "OpenVINO, both in bf16": "{bf16:.2f}",
        "bf16 error over OpenVINO's": "{bf16_error:.2f}",
        "time over the exact shape's": "{exact:.2f}",
    },
    float_files,
    packages=("torch", "onnxruntime", "openvino"),
    mean=True,
)
INT8 = Benchmark(
    ["minilm-8x128", "bert-base-1x128", "resnet-50"],
    measure_int8,
    "Model",
    {
        "anychip in f32": "{f32:.2f}",
        "ONNX Runtime in int8": "{onnx:.2f}",
        "OpenVINO in int8": "{openvino:.2f}",
        "Our error over ONNX Runtime's": "{onnx_error:.2f}",
        "Over OpenVINO's": "{openvino_error:.2f}",
    },
    int8_files,
    packages=("onnxruntime", "openvino", "nncf"),
)
