"""The host's work for a step of 2,000 sequences: scheduling, the step's arrays, and the text of its tokens.

The device is replaced by one that answers at once, with the tokens of a real text.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import anychip
from benchmarks import calls, harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

SEQUENCES, PROMPT, GENERATED = 2000, 128, 128
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True, "max_tokens": GENERATED}
CASES = {
    "Sampling": {},
    "Penalties and min_p": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "min_p": 0.05},
}


def build(targets: list[str]) -> anychip.Artifact:
    """A tiny model with a real tokenizer."""
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(calls.SMOLLM)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return anychip.compile(folder, targets=targets)


def generator(path: Path, options: dict[str, Any]) -> Callable[[], int]:
    """Each call gives the number of its steps."""
    from anychip.core.paging import CHOICE
    from anychip.runtime.stepper import Stepper

    llm = anychip.LLM(path, "cpu", max_num_seqs=SEQUENCES, max_num_batched_tokens=1 << 18, kv_cache_bytes=1 << 27)
    text, random = np.array(llm.vocabulary.encode(Path(argparse.__file__).read_text())), np.random.default_rng(0)
    places = random.integers(len(text), size=SEQUENCES)

    def start(_: Stepper, batch: Any) -> Callable[[], np.ndarray]:
        choices = np.zeros((len(batch.rows), CHOICE), np.int32)
        choices[:, 0] = text[(places[: len(choices)] + batch.positions[batch.rows]) % len(text)]
        return lambda: choices

    def generate() -> int:
        before = llm.stats().steps
        llm.generate(random.choice(text, (SEQUENCES, PROMPT)).tolist(), **SAMPLED, **options)
        return llm.stats().steps - before

    Stepper.start = start
    return generate


def measure(case: str, run: Run) -> Rows:
    workers = run.start("scheduling", generator, CASES[case])
    steps = workers[OURS].call()
    ms = run.race(case, {who: worker.timed() for who, worker in workers.items()}, harness.Pace(3, 0, warm_up=0))[OURS]
    return {case: {"step_ms": ms / steps, "rate": 1e3 * SEQUENCES * GENERATED / ms}}


BENCHMARK = Benchmark(
    CASES,
    measure,
    "Requests",
    {"The host's time for a step": "{step_ms:.1f} ms", "Tokens/s that it could keep up with": "{rate:,.0f}"},
    lambda case, options: {"scheduling": File(partial(build, options.targets))},
)
