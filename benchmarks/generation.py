"""Prefill and decoding on the CPU, beside llama.cpp."""

import argparse
from functools import partial
from pathlib import Path

import torch
import transformers as hf

from benchmarks import calls, harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
PROMPT, GENERATED = 512, 128


def files(scheme: str, options: argparse.Namespace) -> dict[str, File]:
    recipe = partial(calls.compiled, options.model or calls.SMOLLM, targets=options.targets, quantize=scheme)
    return {f"generation.{scheme}": File(recipe)}


@torch.no_grad()
def measure(scheme: str, run: Run) -> Rows:
    """llama.cpp counts at the best of its settings, for each measure."""
    options, source, peers, row = run.options, run.options.model or calls.SMOLLM, {}, {"peer": PEERS[scheme]}
    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    prompt = hf.AutoTokenizer.from_pretrained(source).encode(Path(argparse.__file__).read_text()[:6000])[:PROMPT]
    workers = run.start(f"generation.{scheme}", calls.greedy, options.device, options.threads)
    if options.peers:
        from benchmarks.llama_cpp_peer import entrants

        peers = entrants(model, PEERS[scheme], options.files / "peers" / Path(source).name, options.threads)
    for name, generate in ({who: worker.call for who, worker in workers.items()} | peers).items():
        made = generate(prompt, GENERATED)
        best = model(torch.tensor([prompt + made])).logits[0, PROMPT - 1 : -1].argmax(-1)
        if (agreement := float((best == torch.tensor(made)).float().mean())) <= 0.5:
            raise harness.WrongResultError(f"Only {agreement:.0%} of {name}'s tokens are those of PyTorch in f32.")
    for stage, arguments in {"prefill": (prompt, 1), "decoding": (prompt[:1], GENERATED)}.items():
        contenders = {who: worker.timed(*arguments) for who, worker in workers.items()}
        contenders |= {name: harness.timed(generate, *arguments) for name, generate in peers.items()}
        ms = run.race(f"{scheme}, {stage}", contenders, harness.CPU)
        row |= {stage: min(ms[name] for name in peers) / ms[OURS]} if peers else {}
    return {scheme: row} if peers else {}


BENCHMARK = Benchmark(
    PEERS,
    measure,
    "anychip",
    {
        "llama.cpp": "{peer}",
        f"A prompt of {PROMPT} tokens: our rate over its": "{prefill:.2f}",
        "Generation": "{decoding:.2f}",
    },
    files,
    packages=("llama-cpp-python",),
)
