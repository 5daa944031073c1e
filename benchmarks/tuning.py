"""An encoder's time with its tuning over that without, at the sizes that it was tuned for and at others."""

import argparse
from functools import partial
from pathlib import Path

import torch
from cases import suites

import anychip
from benchmarks import gpu, harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

SIZES = [(1, 16), (1, 128), (2, 128), (4, 128), (8, 128), (16, 128), (32, 128), (8, 512), (128, 128)]
MODELS = {
    "bert-base": ("BERT-base", [(1, 16), (2, 128), (16, 128)]),
    "minilm": ("MiniLM", [(1, 16), (8, 128), (128, 128)]),
}


def tuned(name: str, targets: str, device: str, tuning: Path | None) -> anychip.Artifact:
    untuned, at = gpu.build("large", name, targets), [{"batch": b, "sequence": n} for b, n in MODELS[name][1]]
    return anychip.compile(untuned, tuning=tuning or anychip.tune(untuned, device, at=at))


def files(name: str, options: argparse.Namespace) -> dict[str, File]:
    recipes = {
        f"untuned.{name}": partial(gpu.build, "large", name, options.targets),
        f"tuned.{name}": partial(tuned, name, options.targets, options.device, options.tuning),
    }
    return {key: File(recipe, weights=False, baseline=False) for key, recipe in recipes.items()}


@torch.no_grad()
def measure(name: str, run: Run) -> Rows:
    (label, at), device, module, ratios = MODELS[name], run.options.device, gpu.seeded("large", name).module, {}
    kinds = {kind: run.paths[f"{kind}.{name}"][OURS] for kind in ("untuned", "tuned")}
    models = {kind: anychip.load(path, device, module.state_dict(), check=False) for kind, path in kinds.items()}
    for size in SIZES:
        ids = torch.randint(30000, size, device=suites.place(device))
        expected = gpu.sample(module(input_ids=ids.to(module.device)))
        for kind, model in models.items():
            harness.checked_error(kind, gpu.sample(model(input_ids=ids)), expected, 5e-3)
        contenders = {kind: harness.timed(model, input_ids=ids) for kind, model in models.items()}
        ms = run.race(f"{name}, {size[0]}x{size[1]}", contenders, harness.GPU)
        ratios[size] = ms["tuned"] / ms["untuned"]
    first, second, third = (f"{batch}x{length}" for batch, length in at)
    row = {"tuned": [ratios.pop(size) for size in at], "least": min(ratios.values()), "most": max(ratios.values())}
    return {f"{label}, tuned at {first}, {second} and {third}": row}


BENCHMARK = Benchmark(
    MODELS,
    measure,
    "Model, in f16",
    {
        "At the tuned sizes": "{tuned[0]:.2f}, {tuned[1]:.2f}, {tuned[2]:.2f}",
        "At the others": "{least:.2f} to {most:.2f}",
    },
    files,
    device="cuda",
    packages=("torch", "triton"),
)
