"""What each scheme costs a language model: its size, and its perplexity beside f32's on several texts."""

import argparse
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import anychip
from benchmarks import calls
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

WINDOWS = 16  # of each text, spread evenly over it


def build(scheme: str, calibration: Path, targets: Any, model: str = calls.SMOLLM) -> anychip.Artifact:
    return anychip.compile(
        model, targets=targets, dtype="f32", quantize=scheme, calibration=calibration, generate=False
    )


def files(scheme: str, options: argparse.Namespace) -> dict[str, File]:
    if not options.texts:
        raise ValueError("This benchmark needs --texts.")
    recipe = partial(build, scheme, options.texts[0], options.targets, options.model or calls.SMOLLM)
    return {f"calibrated.{scheme}": File(recipe, baseline=False)}


def costs(model: anychip.Model, texts: Mapping[str, Path], source: str = calls.SMOLLM) -> dict[str, float]:
    """Of a model that was loaded from a file, and compiled from `source`."""
    from anychip.comparison import perplexity

    artifact, original = model.artifact, perplexity.original(source)
    row = {"size": artifact.path.stat().st_size / artifact.manifest.quantization.float_bytes}
    for name, text in texts.items():
        windows = perplexity.windows(artifact, text)
        found = perplexity.fluency(windows[:: max(len(windows) // WINDOWS, 1)][:WINDOWS], model, original)
        row[f"{name}_rise"] = found.perplexity / found.float_perplexity - 1
        row |= {f"{name}_divergence": found.divergence, f"{name}_top1": found.top1}
    return row


def measure(scheme: str, run: Run) -> Rows:
    options, texts = run.options, dict(zip(("wikitext", "manual", "code"), run.options.texts[1:], strict=True))
    with anychip.load(run.paths[f"calibrated.{scheme}"][OURS], options.device, threads=options.threads) as model:
        return {scheme: costs(model, texts, options.model or calls.SMOLLM)}


BENCHMARK = Benchmark(
    ["int8", "w8a8", "fp8", "int4"],
    measure,
    "Scheme",
    {
        "File over the f32 weights": "{size:.3f}",
        "Perplexity rise: WikiText": "{wikitext_rise:.2%}",
        "Manual": "{manual_rise:.2%}",
        "Code": "{code_rise:.2%}",
        "On WikiText: KL divergence": "{wikitext_divergence:.3f}",
        "Top-1 agreement": "{wikitext_top1:.1%}",
    },
    files,
)
