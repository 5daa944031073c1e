"""BERT-base in f32 on Vulkan, beside IREE's own code for the same program."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from cases import suites

import anychip
from benchmarks import cpu, gpu, harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

SHAPE, STOCK = (32, 128), ("ampere", "any")


def build(targets: str) -> anychip.Artifact:
    return anychip.compile(suites.make(suites.recipes("large")["bert-base"], "meta").module, targets=targets)


def build_stock(device: str) -> anychip.Artifact:
    """Without our shaders and loops. IREE gets the exact shape, which suits it best."""
    from anychip.core.records import replace
    from anychip.targets import TARGETS, backend

    ours, module = TARGETS["vulkan"], suites.make(suites.recipes("large")["bert-base"], "meta").module
    flags = {
        "any": tuple(flag.replace("v1.3", "v1.6") for flag in ours.flags),
        "ampere": ("--iree-hal-target-device=gpu=vulkan", "--iree-vulkan-target=ampere"),
    }
    target = replace(ours, kernels=(), loops=replace(ours.loops, counted=False), flags=flags[device])
    inputs = {"input_ids": torch.zeros(SHAPE, dtype=torch.long)}
    with (
        mock.patch.object(backend("vulkan"), "targets", [target]),
        mock.patch("anychip.lowering.iree.driver.rewrite_dispatches"),
    ):
        return anychip.compile(module, (), inputs, {"input_ids": None}, "vulkan", cache=False)


def files(case: str, options: argparse.Namespace) -> dict[str, File]:
    stock = {f"vulkan.{device}": File(partial(build_stock, device), False, False) for device in STOCK * options.peers}
    return {"vulkan": File(partial(build, options.targets), weights=False)} | stock


def caller(path: Path, device: str, ids: np.ndarray) -> Callable[[], np.ndarray]:
    model = anychip.load(path, device, gpu.seeded("large", "bert-base").module.state_dict(), check=False)
    return lambda: model(input_ids=ids)["last_hidden_state"]


@torch.no_grad()
def measure(case: str, run: Run) -> Rows:
    module, ids = gpu.seeded("large", "bert-base").module, torch.randint(30000, SHAPE)
    expected = module(ids.to(module.device)).last_hidden_state.numpy(force=True)
    workers = run.start("vulkan", caller, run.options.device, ids.numpy())
    for device in STOCK * run.options.peers:
        workers[device] = run.start(f"vulkan.{device}", caller, run.options.device, ids.numpy())[OURS]
    for who, worker in workers.items():
        harness.checked_error(who, worker.call(), expected, cpu.TOLERANCE * (100 if who in STOCK else 1))
    ms = run.race(case, {who: worker.timed() for who, worker in workers.items()}, harness.GPU)
    return {"BERT-base, 32x128": {"ms": ms[OURS]} | {name: ms[name] / ms[OURS] for name in STOCK if name in ms}}


BENCHMARK = Benchmark(
    ["bert-base"],
    measure,
    "Model",
    {"anychip, ms": "{ms:.1f}", "IREE's code for Ampere": "{ampere:.2f}", "For any device": "{any:.2f}"},
    files,
    device="vulkan",
)
