"""Generation with Llama's shapes on a card, sampling at temperature 0.8 and top-p 0.95."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import llama

import anychip
from benchmarks import gpu, harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

TOKEN_BYTES = 32 * 2 * 8 * 128 * 2  # of the KV cache
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}
CASES = {f"8b-{name}": (name, "8b") for name in llama.SCHEMES} | {"1b-bf16": ("bf16", "1b")}


def generator(path: Path, device: str, tokens: int | None, shape: str = "8b", options: Any = ()) -> Callable[..., Any]:
    """Without arguments it gives the probe. Each call has new prompts, so that no prefix is reused."""
    llm = llama.load(path, device, tokens and tokens * TOKEN_BYTES, shape, **dict(options))
    random, verifier = np.random.default_rng(0), cache(partial(_verifier, llm))

    def generate(count: int = 0, given: int = 0, made: int = 0, penalty: float = 1.0) -> Any:
        if not count:
            return llama.probe(llm)
        if not made:
            return verifier()(count)
        prompts = random.integers(128000, size=(count, given)).tolist()
        llm.generate(prompts, max_tokens=made, repetition_penalty=penalty, **SAMPLED)
        return None

    return generate


def _verifier(llm: anychip.LLM, context: int = 160) -> Callable[[int], None]:
    """It takes 50 steps of one sequence, which sample after each of so many tokens. The LLM loses its cache to it."""
    from anychip.core import paging
    from anychip.runtime.fixed_cache import FixedCache

    pages = FixedCache(stepper := llm._engine._stepper, 1, 2 * context)

    def verify(tokens: int) -> None:
        batch = paging.make_batch([pages.chunk(0, range(tokens), context, tokens)], [paging.SamplingRow()] * tokens)
        [stepper.start(batch) for _ in range(50)][-1]()

    return verify


def step_bytes(path: Path, tied: bool) -> int:
    """The weights that a step reads. Of the embedding table it reads only a row, unless the head is `tied` to it."""
    from anychip.core.dtypes import NUMPY

    weights = anychip.Artifact.open(path).step().program.weights
    return sum(x.size * NUMPY[x.dtype].itemsize for name, x in weights.items() if tied or "embed_tokens" not in name)


def checked(name: str, shape: str, workers: dict[str, Any], probes: dict[str, Any]) -> float:
    """Our error. The workers end, which makes room for PyTorch's copy."""
    for worker in workers.values():
        worker.close()
    gaps = {who: llama.gap(name, *probe, shape) for who, probe in probes.items()}
    if not all(gap < llama.MAX_GAP for gap in gaps.values()):
        raise harness.WrongResultError(f"The log-probabilities differ from PyTorch's by {gaps}.")
    return gaps[OURS]


def measure(case: str, run: Run) -> Rows:
    (name, shape), paths, bandwidth = CASES[case], run.paths[f"llama-{case}"], gpu.bandwidth()
    torch.cuda.empty_cache()
    workers = run.start(paths, generator, run.options.device, 1 << 16, shape)

    def ms(*arguments: Any, rounds: int = 3, warm_up: int = 1) -> float:
        contenders = {who: worker.timed(*arguments) for who, worker in workers.items()}
        return run.race(f"{case}, {arguments}", contenders, harness.Pace(rounds, 0, warm_up=warm_up))[OURS]

    row = {"first_ms": ms(1, 32, 1, rounds=15, warm_up=3), "prefill": 8e3 * 4096 / ms(8, 4096, 1)}
    row["rate"] = 255e3 / (ms(1, 32, 256) - row["first_ms"])
    row["share"] = row["rate"] * step_bytes(paths[OURS], shape == "1b") / (1e3 * bandwidth)
    row |= {"tb_per_s": bandwidth / 1e9, "batch_rate": 64e3 * 128 / (plain := ms(64, 128, 128))}
    row["penalty"] = ms(64, 128, 128, 1.1) / plain - 1
    probes = {who: worker.call() for who, worker in workers.items()}
    row["drafts"] = ms(9) / ms(1)
    return {case: row | {"gap": checked(name, shape, workers, probes)}}


def files(case: str, options: Any) -> dict[str, File]:
    name, shape = CASES[case]
    return {f"llama-{case}": File(partial(llama.build, name, options.targets, shape), weights=False)}


BENCHMARK = Benchmark(
    CASES,
    measure,
    "Shape and weights",
    {
        "One sequence, tokens/s": "{rate:.0f}",
        "Its weights' share of a copy's bandwidth": "{share:.0%} of {tb_per_s:.2f} TB/s",
        "The first token, after 32": "{first_ms:.1f} ms",
        "Checking 8 drafts, in steps": "{drafts:.2f}",
        "Prompts of 4,096, tokens/s": "{prefill:,.0f}",
        "64 requests of 128 in and 128 out, tokens/s": "{batch_rate:,.0f}",
        "A penalty's cost there": "{penalty:.1%}",
        "Error": "{gap:.2f}",
    },
    files,
    device="cuda",
    packages=("torch", "triton"),
)
