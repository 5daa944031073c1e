"""Llama-3.1-8B's shape on a full card, and with many adapters in a batch."""

import queue
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import adapters, llama

import anychip
from benchmarks import gpu_generation, harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

LOADS = {128: 8000, 2048: 800}  # requests, by the length of their answers
ADAPTERS, RANK = 16, 16
BATCHES = (16, 64, 256)


def saturated(_: str, run: Run) -> Rows:
    options = {"kv_cache_dtype": "fp8"}
    workers = run.start("llama-8b-fp8", gpu_generation.generator, run.options.device, None, "8b", options)
    rates = {}
    for made, count in LOADS.items():
        label = f"{count:,} requests of 128 in and {made:,} out"
        ms = run.race(label, {OURS: workers[OURS].timed(count, 128, made)}, harness.Pace(1, 0, warm_up=0))[OURS]
        rates[label] = 1e3 * count * made / ms
    gap = gpu_generation.checked("fp8", "8b", workers, {OURS: workers[OURS].call()})
    return {label: {"rate": rate, "gap": gap} for label, rate in rates.items()}


def adapted(plain: Path, device: str, roomy: Path) -> Callable[..., Any]:
    """Without arguments it gives the largest differences from peft: with the adapter, and without it."""
    import peft

    torch.manual_seed(1)
    model, random = llama.make("cuda", "8b"), np.random.default_rng(0)
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=adapters.PROJECTIONS))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    options = {"max_model_len": 512, "kv_cache_bytes": 9 << 30, "check": False}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_embedding_layers=False)
        modules = dict.fromkeys(map(str, range(ADAPTERS)), folder)  # each has rows of its own on the card
        llms = [anychip.LLM(plain, device, weights, **options)]
        llms.append(anychip.LLM(roomy, device, weights, lora_modules=modules, **options))

    @torch.no_grad()
    def gap(lora: str | None) -> float:
        (answer,) = llms[1].generate(llama.PROMPT, lora=lora, **llama.PROBE | {"max_tokens": 1})
        theirs = model(torch.tensor([llama.PROMPT], device="cuda")).logits[0, -1].float().log_softmax(-1)
        return max(abs(logprob - float(theirs[token])) for token, logprob in answer.logprobs[0].top.items())

    def generate(count: int = 0, has_adapters: bool = False) -> Any:
        if not count:
            return gap("5"), gap(None)
        posts, sampling = queue.SimpleQueue[Any](), gpu_generation.SAMPLED | {"max_tokens": 128}
        prompts = random.integers(128000, size=(count, 32)).tolist()
        jobs = [(x, sampling | ({"lora": str(n % ADAPTERS)} if has_adapters else {})) for n, x in enumerate(prompts)]
        llms[has_adapters].submit([(*job, posts.put) for job in jobs])
        while count:
            if isinstance(post := posts.get(), Exception):
                raise post
            count -= bool(post.finish_reason)
        return None

    return generate


def with_adapters(_: str, run: Run) -> Rows:
    worker = run.start("llama-8b-bf16", adapted, run.options.device, run.paths["llama-8b-lora"][OURS])[OURS]
    gap, unadapted = worker.call()
    if not gap < llama.MAX_GAP < unadapted:
        raise harness.WrongResultError(f"With and without an adapter, the gaps to peft are {gap} and {unadapted}.")
    rows = {}
    for count in BATCHES:
        contenders = {"base": worker.timed(count, False), "adapters": worker.timed(count, True)}
        ms = run.race(f"{count} requests", contenders, harness.Pace(5 if count < 100 else 3, 0))
        rows[str(count)] = {name: 128e3 * count / each for name, each in ms.items()}
        rows[str(count)] |= {"kept": ms["base"] / ms["adapters"], "gap": gap}
    return rows


def _files(case: str, options: Any) -> dict[str, File]:
    found = gpu_generation.files(case, options)
    if case == "8b-bf16":
        found["llama-8b-lora"] = File(partial(llama.build, "bf16", options.targets, max_lora_rank=RANK), weights=False)
    return {name: file._replace(baseline=False) for name, file in found.items()}


_ON_A_CARD: dict[str, Any] = {"files": _files, "device": "cuda", "packages": ("torch", "triton")}
SATURATED = Benchmark(
    ["8b-fp8"], saturated, "Load", {"Tokens/s generated": "{rate:,.0f}", "Error": "{gap:.2f}"}, **_ON_A_CARD
)
WITH_ADAPTERS = Benchmark(
    ["8b-bf16"],
    with_adapters,
    "Requests",
    {
        "A file without room, tokens/s": "{base:,.0f}",
        "With 16 adapters": "{adapters:,.0f}",
        "Their ratio": "{kept:.2f}",
        "Error": "{gap:.2f}",
    },
    **_ON_A_CARD,
)
