"""anychip's public calls, as workers make them. This module is light, so that a worker holds no PyTorch."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import anychip

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
Greedy = Callable[[list[int], int], list[int]]  # from a prompt, so many greedy tokens
Transcribe = Callable[[np.ndarray], str]


def compiled(model: str, **options: Any) -> anychip.Artifact:
    return anychip.compile(model, **options)


def forward(
    path: Path, device: str, threads: int, inputs: Mapping[str, np.ndarray], output: str
) -> Callable[[], np.ndarray]:
    model = anychip.load(path, device, threads=threads)
    return lambda: model(**inputs)[output]


def embedder(path: Path, device: str, threads: int) -> Callable[[list[str]], np.ndarray]:
    pipeline = anychip.Pipeline(anychip.load(path, device, threads=threads))
    return lambda texts: np.stack([answer["embedding"] for answer in pipeline(texts, normalize_embeddings=True)])


def greedy(path: Path, device: str, threads: int) -> Greedy:
    llm = anychip.LLM(path, device, threads=threads, enable_prefix_caching=False)
    return lambda prompt, count: llm.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True)[0].token_ids


def transcriber(path: Path, device: str, threads: int) -> Transcribe:
    llm = anychip.LLM(path, device, threads=threads, enable_prefix_caching=False)
    return lambda samples: llm.generate({"multi_modal_data": {"audio": samples}}, language="en")[0].text
