"""A vector for each text, from an encoder's hidden states."""

import asyncio
import base64
from typing import Any

from anychip.artifact import Artifact
from anychip.errors import InputError
from anychip.integrations.server.http_errors import too_long
from anychip.integrations.server.protocol import EmbeddingRequest, listed
from anychip.integrations.server.threads import in_thread
from anychip.pipelines.encoder import Encoded
from anychip.pipelines.inputs import Inputs
from anychip.pipelines.pooling import STATES, Pooler
from anychip.preprocessing.tokenizer import Tokens
from anychip.runtime.model import Model


class EmbeddingHandler:
    """The handler of embedding requests."""

    @staticmethod
    def suits(artifact: Artifact) -> bool:
        signature = artifact.forward().signature
        inputs, required = (
            {spec.name for spec in signature.inputs},
            {p.name for p in signature.parameters if p.required},
        )
        reads_text = {"input_ids", "attention_mask"} <= inputs and required <= {"input_ids", "attention_mask"}
        return reads_text and any(spec.name == STATES for spec in signature.outputs)

    def __init__(self, model: Model, pooling: str | None = None):
        inputs = Inputs(model.artifact)
        self.model, self._inputs, self._pooler = model, inputs, Pooler(model.artifact, inputs, pooling)
        self._batcher = inputs.batcher
        self.max_model_len = self._batcher.max_length
        self._turn = asyncio.Lock()  # so that waiting requests hold no thread, and can be cancelled

    async def answer(self, body: EmbeddingRequest, name: str) -> dict[str, Any]:
        given, prompt = listed(body.input, "input"), self._inputs.settings.prompt(name=body.prompt_name)
        if body.prompt_name is not None and not all(isinstance(text, str) for text in given):
            raise InputError("prompt_name is for texts. Token ids are read as they are given.")
        prompts = [prompt if isinstance(text, str) else "" for text in given]
        texts = await in_thread(lambda: [self._tokens(text, prompt) for text in given])
        vectors: dict[int, Any] = {}
        for group in await in_thread(lambda: list(self._batcher.groups(texts))):
            rows = [texts[n] for n in group], [prompts[n] for n in group]
            async with self._turn:
                found = await in_thread(self._embed, *rows, body.encoding_format == "base64")
            vectors |= zip(group, found, strict=True)
        data = [{"object": "embedding", "index": n, "embedding": vectors[n]} for n in range(len(texts))]
        count = sum(map(len, texts))
        return {"object": "list", "data": data, "model": name, "usage": {"prompt_tokens": count, "total_tokens": count}}

    def _tokens(self, text: str | list[int], prompt: str) -> Tokens:
        """An input's tokens.

        A text is cut where its folder says, as by `Pipeline`. What the model itself cannot take is refused.
        """
        if not text:
            raise InputError("An input must not be empty.")
        if isinstance(text, str) and self._inputs.tokenizer.exceeds(text, self.max_model_len):
            raise too_long(f"over {self.max_model_len} in one input", self.max_model_len, "input")
        tokens = self._inputs.tokenizer.tokens(text, prompt=prompt) if isinstance(text, str) else text
        if len(tokens) > self.max_model_len:
            raise too_long(f"{len(tokens)} in one input", self.max_model_len, "input")
        if isinstance(tokens, Tokens):
            return self._batcher.truncated(tokens)
        if not all(0 <= token < 2**31 for token in tokens):
            raise InputError("An input has an id that is not a token's.")
        return Tokens.of_ids(tokens)

    def _embed(self, texts: list[Tokens], prompts: list[str], binary: bool) -> list[Any]:
        arrays, places = self._batcher.arrays(texts)
        outputs = self.model.run(arrays)
        rows = [{name: x[row : row + 1] for name, x in outputs.items() if x.ndim} for row in range(len(texts))]
        pooled = self._pooler.embed(
            list(zip(map(Encoded, texts, rows, places), map(self._pooler.skipped, prompts), strict=True))
        )
        vectors = self._pooler.scaled(pooled[:, : self._pooler.truncate_dim]).astype("<f4")
        return [base64.b64encode(vector.data).decode() if binary else vector.tolist() for vector in vectors]
