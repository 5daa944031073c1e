"""A vector of length 1 for each text, from an encoder's hidden states."""

import asyncio
import base64
from collections.abc import Iterator
from typing import Any

import numpy as np
from starlette.concurrency import run_in_threadpool

from anychip.artifact import Artifact
from anychip.dtypes import Array
from anychip.errors import InputError
from anychip.generation.text import Vocabulary
from anychip.runtime.model import Model
from anychip.serving.bodies import Embedding, listed
from anychip.serving.refusals import too_long
from anychip.tasks.pooling import STATES, pooler, unit_length

_CALL_TOKENS = 8192


class Embedder:
    @staticmethod
    def suits(artifact: Artifact) -> bool:
        signature = artifact.manifest.program.signature
        inputs, required = (
            {spec.name for spec in signature.inputs},
            {p.name for p in signature.parameters if p.required},
        )
        reads_text = {"input_ids", "attention_mask"} <= inputs and required <= {"input_ids", "attention_mask"}
        return reads_text and any(spec.name == STATES for spec in signature.outputs)

    def __init__(self, model: Model, pooling: str | None = None):
        notes = model.artifact.manifest.metadata
        self.model, self._pool, self._vocabulary = model, pooler(model.artifact, pooling), Vocabulary(model.artifact)
        self.max_model_len = int(notes.get("longest", 1 << 20))
        self._most_characters = self.max_model_len * max(self._vocabulary.longest_token(), 128)
        self._turn = asyncio.Lock()  # so that waiting requests hold no thread, and can be cancelled

    async def answer(self, body: Embedding, name: str) -> dict[str, Any]:
        texts = listed(body.input, "input")
        rows = await run_in_threadpool(lambda: [self._tokens(text) for text in texts])
        vectors: dict[int, Array] = {}
        for group in _groups(rows):
            async with self._turn:
                vectors |= zip(group, await run_in_threadpool(self._embed, [rows[n] for n in group]), strict=True)
        binary, count = body.encoding_format == "base64", sum(map(len, rows))
        data = [
            {
                "object": "embedding",
                "index": n,
                "embedding": base64.b64encode(x.data).decode() if binary else x.tolist(),
            }
            for n, x in sorted(vectors.items())
        ]
        return {"object": "list", "data": data, "model": name, "usage": {"prompt_tokens": count, "total_tokens": count}}

    def _tokens(self, text: str | list[int]) -> list[int]:
        if not text:
            raise InputError("An input must not be empty.")
        if len(text) > self._most_characters:
            raise too_long(f"{len(text)} characters", self.max_model_len, "input")
        tokens = self._vocabulary.encode(text) if isinstance(text, str) else text
        if len(tokens) > self.max_model_len:
            raise too_long(f"{len(tokens)} in one input", self.max_model_len, "input")
        if not tokens or not all(0 <= token < 2**31 for token in tokens):
            raise InputError("An input has no tokens, or an id that is not one.")
        return tokens

    def _embed(self, rows: list[list[int]]) -> list[Array]:
        mask = np.arange(max(map(len, rows))) < np.array([len(row) for row in rows])[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        states = self.model(input_ids=ids, attention_mask=mask.astype(np.int64))[STATES].astype(np.float32)
        pooled = [self._pool(its[: len(row)]) for its, row in zip(states, rows, strict=True)]
        return [unit_length(vector).astype("<f4") for vector in pooled]


def _groups(rows: list[list[int]]) -> Iterator[list[int]]:
    """Rows of like length share a call."""
    order = sorted(range(len(rows)), key=lambda n: -len(rows[n]))
    while order:
        count = max(_CALL_TOKENS // len(rows[order[0]]), 1)
        yield order[:count]
        order = order[count:]
