"""Vulkan beside anychip's own CUDA code, on one NVIDIA card. The weights are seeded."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import llama, suites
from torch.utils import _pytree as pytree

import anychip
from benchmarks import gpu, harness
from benchmarks.checkout import File
from benchmarks.gpu_generation import generator
from benchmarks.run import OURS, Benchmark, Rows, Run

BACKENDS = ("vulkan", "cuda")
LLAMA, PROMPT, ANSWER = "llama-1b", 512, 256


def files(case: str, options: argparse.Namespace) -> dict[str, File]:
    """`--targets` may name targets of both backends."""
    found = {}
    for backend in BACKENDS:
        targets = ",".join(name for name in options.targets.split(",") if name.startswith(backend)) or backend
        recipe = (
            partial(llama.build, "int4", targets, "1b") if case == LLAMA else partial(gpu.build, "race", case, targets)
        )
        found[f"{backend}.{case}"] = File(recipe, weights=False, baseline=False)
    return found


def caller(path: Path, name: str) -> Callable[[int], Any]:
    """As `gpu.caller`, with inputs and results that stay on Vulkan's device."""
    case = gpu.seeded("race", name)
    model = anychip.load(path, "vulkan", case.module.state_dict(), check=False)
    calls = [pytree.tree_map(model.to_device, suites.moved(call, "cpu", torch.half)) for call in case.calls]
    return lambda position: model(*calls[position][0], **calls[position][1])


def sample(output: Any) -> np.ndarray:
    return gpu.sample(pytree.tree_map_only(anychip.DeviceArray, lambda x: torch.from_numpy(x.numpy()), output))


def _row(ms: dict[str, float], error: float) -> dict[str, float]:
    return {"ms": ms["vulkan"], "cuda_ms": ms["cuda"], "ratio": ms["cuda"] / ms["vulkan"], "error": error}


@torch.no_grad()
def _model(name: str, run: Run) -> Rows:
    case, rows = gpu.seeded("race", name), {}
    workers = {
        "vulkan": run.start(f"vulkan.{name}", caller, name),
        "cuda": run.start(f"cuda.{name}", gpu.caller, name, "cuda"),
    }
    for position, label in zip(case.timed, gpu.MODEL_LABELS[name], strict=True):
        args, kwargs = suites.moved(suites.moved(case.calls[position], "cuda", torch.half), "cuda", torch.float32)
        expected = sample(case.module(*args, **kwargs))
        found = {who: each[OURS].call(position, then=sample) for who, each in workers.items()}
        errors = {who: harness.checked_error(who, x, expected, gpu.TOLERANCE) for who, x in found.items()}
        ms = run.race(label, {who: each[OURS].timed(position) for who, each in workers.items()}, harness.GPU)
        rows[label] = _row(ms, errors["vulkan"])
    return rows


def _generation(run: Run) -> Rows:
    """The error is the largest difference from PyTorch in the log-probability of a likely token."""
    workers = {who: run.start(f"{who}.{LLAMA}", generator, who, 4096, "1b")[OURS] for who in BACKENDS}
    gaps = {who: llama.gap("int4", *worker.call(), "1b") for who, worker in workers.items()}
    if not all(gap < llama.MAX_GAP for gap in gaps.values()):
        raise harness.WrongResultError(f"The log-probabilities differ from PyTorch's by {gaps}.")

    def ms(given: int, made: int, rounds: int) -> dict[str, float]:
        contenders = {who: worker.timed(1, given, made) for who, worker in workers.items()}
        return run.race(f"{given} in, {made} out", contenders, harness.Pace(rounds, 0, warm_up=2))

    first, whole = ms(32, 1, 9), ms(32, ANSWER, 5)
    each = {who: (whole[who] - first[who]) / (ANSWER - 1) for who in BACKENDS}
    return {
        "Llama-3.2-1B's shape in int4, each token generated": _row(each, gaps["vulkan"]),
        f"The same, a prompt of {PROMPT} tokens": _row(ms(PROMPT, 1, 9), gaps["vulkan"]),
    }


BENCHMARK = Benchmark(
    ["bert-base", "vit-base", "resnet-50", "whisper-small-encoder", LLAMA],
    lambda case, run: _generation(run) if case == LLAMA else _model(case, run),
    "Model",
    {
        "Vulkan, ms": "{ms:#.3g}",
        "CUDA, ms": "{cuda_ms:#.3g}",
        "Vulkan's rate over CUDA's": "{ratio:.2f}",
        "Error": "{error:.1e}",
    },
    files,
    device="vulkan",
    packages=("torch", "triton"),
)
