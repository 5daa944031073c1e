"""What a JSON schema costs 64 sequences of Llama-3.1-8B's shape, with a made-up vocabulary of that model's size."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from cases import llama, vocabularies
from cases.json_schemas import BOOLEAN, INTEGER, STRING, array, record
from llguidance import LLMatcher, LLTokenizer

import anychip
from benchmarks import harness
from benchmarks.gpu_generation import SAMPLED, TOKEN_BYTES, files
from benchmarks.run import OURS, Benchmark, Rows, Run

VOCABULARY, SEQUENCES, PROMPT, GENERATED = 128256, 64, 32, 256
_ROLE, _AGE = {"enum": ["admin", "editor", "viewer"]}, INTEGER | {"minimum": 0, "maximum": 120}
ITEMS = {  # of a list that is too long for any answer to end
    "Records of strings, numbers, choices and lists": record(
        name=STRING, age=_AGE, role=_ROLE, active=BOOLEAN, tags=array(STRING)
    ),
    "Strings with a maxLength": record(name=STRING | {"maxLength": 40}, city=STRING | {"maxLength": 20}),
}


def generator(path: Path, device: str, schema: dict[str, Any]) -> Callable[[bool], Any]:
    """Each call has new prompts. Seeded weights would never end a string, so the schema comes with a logit bias."""
    artifact = vocabularies.with_tokenizer(anychip.Artifact.open(path), VOCABULARY)
    llm = llama.load(artifact, device, 2 * SEQUENCES * (PROMPT + GENERATED) * TOKEN_BYTES)
    structured = {"json_schema": schema, "logit_bias": dict.fromkeys(llm.vocabulary.encode('"'), 9)}
    random = np.random.default_rng(0)

    def generate(has_schema: bool) -> list[tuple[str, int]]:
        prompts = random.integers(128000, size=(SEQUENCES, PROMPT)).tolist()
        answers = llm.generate(prompts, max_tokens=GENERATED, **SAMPLED, **(structured if has_schema else {}))
        return [(answer.text, len(answer.token_ids)) for answer in answers]

    return generate


def starts_validly(text: str, schema: dict[str, Any]) -> bool:
    """Byte by byte, and so without the masks of the vocabulary."""
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_json_schema(schema), log_level=0)
    return matcher.consume_tokens(list(text.rstrip("\ufffd").encode()))


def measure(case: str, run: Run) -> Rows:
    schema = array(ITEMS[case], 1000, 1000)
    worker = run.start({OURS: run.paths["llama-8b-bf16"][OURS]}, generator, run.options.device, schema)[OURS]
    for text, count in worker.call(True):
        if count != GENERATED or not starts_validly(text, schema):
            raise harness.WrongResultError(f"This is no start of an answer to the schema: {text!r:.400}")
    ms = run.race(case, {OURS: worker.timed(True), "no schema": worker.timed(False)}, harness.Pace(7, 0))
    rates = {name: 1e3 * SEQUENCES * GENERATED / ms[who] for name, who in [("rate", OURS), ("plain", "no schema")]}
    return {case: rates | {"cost": ms[OURS] / ms["no schema"] - 1}}


BENCHMARK = Benchmark(
    ITEMS,
    measure,
    "Schema",
    {"Without it, tokens/s": "{plain:,.0f}", "With it": "{rate:,.0f}", "More time": "{cost:.1%}"},
    lambda case, options: files("8b-bf16", options),
    device="cuda",
    packages=("llguidance", "torch", "triton"),
)
