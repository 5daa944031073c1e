"""Speculation by n-grams on the CPU: the rate with it over the rate without, for the same tokens."""

import argparse
import inspect
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import anychip
from benchmarks import calls, harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

SCHEMES = {"f32": {"dtype": "f32"}, "bf16": {"dtype": "bf16"}, "int8": {"quantize": "int8"}}
LETTER = (
    "Dear Ms Okafor, thank you for your order of twelve oak chairs and one long table. The chairs left our workshop on"
    " Monday, and should reach you by the end of the week. The table needs a second coat of oil, so it will follow"
    " about ten days later. Our driver will ring an hour before he arrives, and will carry everything to the room that"
    " you choose. If any piece has been damaged on the way, please send us a photograph within a month, and we will"
    " repair or replace it at no cost to you. We hope that the furniture gives you many years of good use."
)
QUESTIONS = ["Why is the sky blue?", "Write a story about a fox.", "How do I make bread?", "What is inflation?"]


def _edit(request: str, text: str, start: int) -> list[dict[str, str]]:
    """A model this small follows the request only once the answer has been begun for it."""
    return [{"role": "user", "content": f"{request}\n\n{text}"}, {"role": "assistant", "content": text[:start]}]


def _ask(questions: list[str]) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": question}] for question in questions]


EDITS = [
    _edit("Repeat this letter, with its spelling corrected.", LETTER.replace("chairs", "chiars", 1), 24),
    _edit("Repeat this function, with type annotations.", inspect.getsource(textwrap.indent), 10),
]
# The batches of chats, the tokens of each answer, and the temperature.
LOADS: dict[str, tuple[list[Any], int, float]] = {
    "editing": ([[chat] for chat in EDITS], 128, 0),
    "questions": ([[chat] for chat in _ask(QUESTIONS)], 64, 0),
    "sampled": ([[chat] for chat in _ask(QUESTIONS)], 64, 0.8),
    "four": ([_ask(QUESTIONS)], 64, 0.8),
    "load": ([_ask([f"{n}. {question}" for n in range(8) for question in QUESTIONS])], 32, 0.8),
}


def generator(path: Path, device: str, threads: int) -> Callable[[str, int, str | None], list[list[int]]]:
    load = partial(anychip.LLM, path, device, threads=threads, enable_prefix_caching=False)
    models = {way: load(speculative=way) for way in (None, "ngram")}

    def generate(name: str, number: int, way: str | None) -> list[list[int]]:
        batches, count, temperature = LOADS[name]
        options = {"max_tokens": count, "temperature": temperature, "seed": 0, "ignore_eos": True}
        prompts = [models[way].chat_prompt(x, {"continue_final_message": len(x) > 1}) for x in batches[number]]
        return [answer.token_ids for answer in models[way].generate(prompts, **options)]

    return generate


def files(scheme: str, options: argparse.Namespace) -> dict[str, File]:
    recipe = partial(calls.compiled, options.model or calls.SMOLLM, targets=options.targets, **SCHEMES[scheme])
    return {f"speculation.{scheme}": File(recipe, baseline=False)}


def measure(scheme: str, run: Run) -> Rows:
    """The tokens are compared in f32, since in 16 bits a step's size can tip a close choice."""
    worker, row = run.start(f"speculation.{scheme}", generator, run.options.device, run.options.threads)[OURS], {}
    for name, (batches, *_) in LOADS.items():
        times, pace = [], harness.Pace(5 if len(batches) > 1 else 9, 0, warm_up=0)
        for number in range(len(batches)):
            if scheme == "f32" and worker.call(name, number, None) != worker.call(name, number, "ngram"):
                raise harness.WrongResultError(f"Speculation changes the tokens of {name}.")
            contenders = {"plain": worker.timed(name, number, None), OURS: worker.timed(name, number, "ngram")}
            times.append(run.race(f"{scheme}, {name} {number}", contenders, pace))
        row[name] = sum(ms["plain"] for ms in times) / sum(ms[OURS] for ms in times)
    return {scheme: row}


BENCHMARK = Benchmark(
    SCHEMES,
    measure,
    "Weights",
    {
        "Editing a given text": "{editing:.2f}",
        "Questions, greedy": "{questions:.2f}",
        "Questions, sampled": "{sampled:.2f}",
        "4 at once": "{four:.2f}",
        "32 at once": "{load:.2f}",
    },
    files,
)
