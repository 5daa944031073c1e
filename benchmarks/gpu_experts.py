"""Generation with the shapes of large mixtures of experts on a card, sampling at temperature 0.8 and top-p 0.95."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import large_experts, llama

from benchmarks import gpu, harness
from benchmarks.checkout import File
from benchmarks.gpu_generation import SAMPLED
from benchmarks.run import OURS, Benchmark, Rows, Run

# The requests that run together, which the KV cache must hold beside the weights, and the bytes of that.
LOADS = {"qwen3-30b-a3b": (48, 10 << 30), "gpt-oss-20b": (512, 40 << 30)}


def generator(path: Path, device: str, name: str) -> Callable[..., Any]:
    """Without arguments it gives the figures that PyTorch knows. Each call has new prompts."""
    model, (batch, room), random = large_experts.seeded(name), LOADS[name], np.random.default_rng(0)
    llm = large_experts.load(path, device, model, kv_cache_bytes=room, max_num_seqs=batch)
    last_tokens: list[list[int]] = []

    def generate(count: int = 0, given: int = 0, made: int = 0) -> Any:
        if not count:
            touched = large_experts.experts_touched(model, last_tokens)
            return {"gap": large_experts.gap(model, *llama.probe(llm)), "touched": touched} | large_experts.sizes(
                model, name
            )
        answers = llm.generate(random.integers(128000, size=(count, given)).tolist(), max_tokens=made, **SAMPLED)
        last_tokens[:] = [answer.token_ids[-8:] for answer in answers]
        return None

    return generate


def measure(name: str, run: Run) -> Rows:
    bandwidth, batch = gpu.bandwidth(), LOADS[name][0]
    torch.cuda.empty_cache()
    (worker,) = run.start(name, generator, run.options.device, name).values()

    def ms(count: int, given: int, made: int, rounds: int, warm_up: int = 1) -> float:
        label, pace = f"{name}, {count} x ({given} in, {made} out)", harness.Pace(rounds, 0, warm_up=warm_up)
        return run.race(label, {OURS: worker.timed(count, given, made)}, pace)[OURS]

    first = ms(1, 32, 1, 9, 3)
    row = {"rate": 255e3 / (ms(1, 32, 256, 3) - first), "long_first_ms": ms(1, 2048, 1, 5, 2), "batch": batch}
    row["batch_rate"] = 1e6 * batch / ms(batch, 1000, 1000, 1, 0)
    row |= worker.call()
    if not row["gap"] < llama.MAX_GAP:
        raise harness.WrongResultError(f"The log-probabilities differ from PyTorch's by {row['gap']}.")
    return {name: row | {"share": row["rate"] * row["active_bytes"] / (1e3 * bandwidth), "tb_per_s": bandwidth / 1e9}}


BENCHMARK = Benchmark(
    large_experts.CONFIGS,
    measure,
    "Shape",
    {
        "One sequence, tokens/s": "{rate:.0f}",
        "Its active weights' share of a copy's bandwidth": "{share:.0%} of {tb_per_s:.2f} TB/s",
        "The first token, after 2,048": "{long_first_ms:.0f} ms",
        "Requests of 1,000 tokens in and 1,000 out, tokens/s": "{batch_rate:,.0f} for {batch}",
        "A layer's experts that a step touches, for one and for those": "{slots} and {touched:.1f} of {experts}",
        "Error": "{gap:.2f}",
    },
    lambda name, options: {
        name: File(partial(large_experts.build, name, options.targets), weights=False, baseline=False)
    },
    device="cuda",
    packages=("torch", "triton"),
)
