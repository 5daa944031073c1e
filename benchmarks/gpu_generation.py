"""Generation with Llama-3.1-8B's shape on a card, sampling at temperature 0.8 and top-p 0.95."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import llama

import anychip
from benchmarks import gpu, harness
from benchmarks.checkout import File
from benchmarks.run import BASELINE, OURS, Benchmark, Rows, Run

TOKEN_BYTES = 32 * 2 * 8 * 128 * 2  # of the KV cache
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}


def generator(path: Path, device: str, tokens: int, shape: str = "8b") -> Callable[..., Any]:
    """Without arguments it gives the probe. Each call has new prompts, so that no prefix is reused."""
    llm, random = llama.load(path, device, tokens * TOKEN_BYTES, shape), np.random.default_rng(0)

    def generate(count: int = 0, given: int = 0, made: int = 0) -> Any:
        if not count:
            return llama.probe(llm)
        return llm.generate(random.integers(128000, size=(count, given)).tolist(), max_tokens=made, **SAMPLED)

    return generate


def step_bytes(path: Path) -> int:
    """The weights that a step reads. Of the embedding table it reads only a row."""
    from anychip.core.dtypes import NUMPY

    weights = anychip.Artifact.open(path).step().program.weights
    return sum(x.size * NUMPY[x.dtype].itemsize for name, x in weights.items() if "embed_tokens" not in name)


def measure(name: str, run: Run) -> Rows:
    """Two checkouts' KV caches for 128 long answers would not fit the card, so beside a baseline those are short."""
    paths, bandwidth, long = run.paths[f"llama-8b.{name}"], gpu.bandwidth(), 256 if BASELINE in run.checkouts else 2048
    torch.cuda.empty_cache()
    workers = run.start(paths, generator, run.options.device, 128 * (long + 128))
    probes = {who: worker.call() for who, worker in workers.items()}

    def ms(count: int, given: int, made: int, rounds: int, warm_up: int = 1) -> float:
        contenders = {who: worker.timed(count, given, made) for who, worker in workers.items()}
        label = f"{name}, {count} x ({given} in, {made} out)"
        return run.race(label, contenders, harness.Pace(rounds, 0, warm_up=warm_up))[OURS]

    row = {"first_ms": ms(1, 32, 1, 15, 3), "long_first_ms": ms(1, 2048, 1, 9, 3), "batch_ms": ms(128, 32, 1, 9, 3)}
    row["rate"] = 255e3 / (ms(1, 32, 256, 5) - row["first_ms"])
    row |= {"share": row["rate"] * step_bytes(paths[OURS]) / (1e3 * bandwidth), "tb_per_s": bandwidth / 1e9}
    if BASELINE in workers:
        ms(128, 32, long, 3)
    else:
        row["batch_rate"] = 128e3 * long / ms(128, 32, long, 1, 0)
    for worker in workers.values():
        worker.close()  # which makes room for PyTorch's copy
    gaps = {who: llama.gap(name, *probe) for who, probe in probes.items()}
    if not all(gap < llama.MAX_GAP for gap in gaps.values()):
        raise harness.WrongResultError(f"The log-probabilities differ from PyTorch's by {gaps}.")
    return {name: row | {"gap": gaps[OURS]}}


BENCHMARK = Benchmark(
    llama.SCHEMES,
    measure,
    "Weights",
    {
        "One sequence, tokens/s": "{rate:.0f}",
        "Its weights' share of a copy's bandwidth": "{share:.0%} of {tb_per_s:.2f} TB/s",
        "The first token, after 32 and after 2,048": "{first_ms:.1f} and {long_first_ms:.0f} ms",
        "128 requests of 32 tokens in and 2,048 out, tokens/s": "{batch_rate:,.0f}",
        "The same with 1 out, until the last answer": "{batch_ms:.0f} ms",
        "Error": "{gap:.2f}",
    },
    lambda name, options: {f"llama-8b.{name}": File(partial(llama.build, name, options.targets), weights=False)},
    device="cuda",
    packages=("torch", "triton"),
)
