"""An encoder's answers: embeddings, classes or a ranking. The inputs of all requests share the model's calls."""

import base64
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from starlette.types import Send

from anychip.artifact import Artifact
from anychip.core.dtypes import Array
from anychip.errors import AnychipError, InputError
from anychip.integrations.server.admission import Quota
from anychip.integrations.server.batching import BatchQueue
from anychip.integrations.server.completions import Reply
from anychip.integrations.server.encoder_inputs import Given, read_tokens
from anychip.integrations.server.encoder_requests import (
    ClassificationRequest,
    EmbeddingRequest,
    EncoderRequest,
    RerankRequest,
)
from anychip.integrations.server.http_errors import HttpError
from anychip.integrations.server.metrics import Metrics
from anychip.integrations.server.protocol import RequestBody, listed
from anychip.integrations.server.streaming import send_json, send_short_json
from anychip.integrations.server.threads import in_thread
from anychip.pipelines.classification import reranks
from anychip.pipelines.encoder import Encoder
from anychip.pipelines.inputs import Inputs
from anychip.pipelines.pooling import STATES, Pooler, unit_length
from anychip.pipelines.scores import Scorer
from anychip.preprocessing.tokenizer import Tokens
from anychip.runtime.model import Model

ENCODER_ROUTES: dict[str, type[RequestBody]] = {"/v1/embeddings": EmbeddingRequest, "/classify": ClassificationRequest}
ENCODER_ROUTES |= dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankRequest)
_MAX_INPUTS, _MAX_DOCUMENTS = 2048, 10_000  # of one request
_MAX_CHARACTERS = 1 << 23  # of a ranking, in which the query counts once for each document
_WAITING_TOKENS, _MIN_TOKENS = 1 << 22, 64  # of all requests. An input counts as the second at least, for its result.
_FEW, _SHORT = 8, 2048  # inputs and characters, that cost the event loop less than handing them to a thread would
# From a request's results: its answer without the list in it, the name of that list, and its items.
_Answer = Callable[[list[Array]], tuple[dict[str, Any], str, Iterator[dict[str, Any]]]]


@dataclass(frozen=True)
class _Input:
    tokens: Tokens
    skipped: int  # by the pooling

    def __len__(self) -> int:
        return len(self.tokens)


class EncoderHandler:
    """The handler of the requests for one encoder."""

    @staticmethod
    def suits(artifact: Artifact) -> bool:
        signature, task = artifact.forward().signature, artifact.manifest.metadata.head.task
        inputs, outputs = ({spec.name for spec in specs} for specs in (signature.inputs, signature.outputs))
        required, masked = {p.name for p in signature.parameters if p.required}, {"input_ids", "attention_mask"}
        reads_text = masked <= inputs and required <= {*masked, "token_type_ids"}
        return reads_text and ("logits" if task == "classify" else STATES) in outputs

    def __init__(self, model: Model, pooling: str | None = None):
        artifact = model.artifact
        self.model, self.inputs, self._scorer = model, Inputs(artifact), Scorer(artifact)
        if (classifies := artifact.manifest.metadata.head.task == "classify") and pooling:
            raise InputError("--pooling is for a model that gives embeddings, and this one classifies.")
        self._pooler = None if classifies else Pooler(artifact, self.inputs, pooling)
        self._encoder, self.max_model_len = Encoder(model, self.inputs), self.inputs.batcher.max_length
        self._batches = BatchQueue(self._compute, self.inputs.batcher.call_tokens // 2)
        self._waiting = Quota(_WAITING_TOKENS, "The server's queue is full")

    def starts(self, name: str, metrics: Metrics) -> dict[type, Callable[[Any, int, ExitStack], Awaitable[Reply]]]:
        """For each kind of request that the model serves, the function that starts one."""
        readers: dict[type, Any] = (
            {EmbeddingRequest: self._embed} if self._pooler else {ClassificationRequest: self._classify}
        )
        readers |= {RerankRequest: self._rerank} if reranks(self.model.artifact) else {}
        return {kind: partial(self._start, name, metrics, read) for kind, read in readers.items()}

    def close(self) -> None:
        self._batches.close()

    async def _start(
        self, name: str, metrics: Metrics, read: Callable[[Any], tuple[list[Given], _Answer]], body: EncoderRequest,
        tenant: int, until: ExitStack,
    ) -> Reply:  # fmt: skip
        given, answer = read(body)
        short = len(given) <= _FEW and _characters(given) <= _SHORT
        inputs = self._inputs(given, body) if short else await in_thread(self._inputs, given, body)
        self._waiting.take(min(sum(max(len(each), _MIN_TOKENS) for each in inputs), self._waiting.size), until)

        async def reply(send: Send) -> None:
            head, key, items = answer(await self._batches.results(inputs))
            metrics.count(count := sum(map(len, inputs)))
            head |= {"model": name, "usage": {"prompt_tokens": count, "total_tokens": count}}
            await (send_short_json(head | {key: list(items)}, send) if short else send_json(head | {key: items}, send))

        return reply

    def _inputs(self, given: Sequence[Given], body: EncoderRequest) -> list[_Input]:
        texts = read_tokens(self.inputs, given, body, "documents" if isinstance(body, RerankRequest) else "input")
        skipped = self._pooler.skipped(self.inputs.settings.prompt(name=body.prompt_name)) if self._pooler else 0
        return [_Input(tokens, skipped * isinstance(text, str)) for tokens, (text, _) in zip(texts, given, strict=True)]

    def _compute(self, inputs: list[_Input]) -> list[Array]:
        """The whole vector or the logits of each input."""
        results: dict[int, Array] = {}
        for call in self._encoder.run([each.tokens for each in inputs]):
            if self._pooler:
                found = self._pooler.embed([(text, inputs[number].skipped) for number, text in call.items()])
            else:
                found = np.concatenate([text.outputs["logits"] for text in call.values()], dtype=np.float64)
            if not np.isfinite(found).all():
                raise AnychipError("The model's result has NaN or infinite values. Compile it in a wider dtype.")
            results |= zip(call, map(np.array, found), strict=True)
        return [results[number] for number in range(len(inputs))]

    def _embed(self, body: EmbeddingRequest) -> tuple[list[Given], _Answer]:
        pooler = self._pooler
        assert pooler is not None

        def item(number: int, vector: Array) -> dict[str, Any]:
            vector = vector[: body.dimensions or pooler.truncate_dim]
            if False not in (body.use_activation, body.normalize):
                vector = unit_length(vector) if body.normalize else pooler.scaled(vector)
            vector = vector.astype("<f4")
            values = base64.b64encode(vector.data).decode() if body.encoding_format == "base64" else vector.tolist()
            return {"object": "embedding", "index": number, "embedding": values}

        def answer(vectors: list[Array]) -> Any:
            if (body.dimensions or 0) > len(vectors[0]):
                raise HttpError(400, f"The model's vectors have {len(vectors[0])} dimensions.", None, "dimensions")
            return _listing("embd"), "data", (item(*each) for each in enumerate(vectors))

        return _single(body), answer

    def _classify(self, body: ClassificationRequest) -> tuple[list[Given], _Answer]:
        def item(number: int, logits: Array) -> dict[str, Any]:
            label, scores = self._scorer.label(int(logits.argmax())), self._scores(logits, body)
            return {"index": number, "label": label, "probs": scores.tolist(), "num_classes": len(scores)}

        return _single(body), lambda rows: (_listing("classify"), "data", (item(*each) for each in enumerate(rows)))

    def _rerank(self, body: RerankRequest) -> tuple[list[Given], _Answer]:
        if not 0 < len(body.documents) <= _MAX_DOCUMENTS:
            raise HttpError(400, f"A request must have from 1 to {_MAX_DOCUMENTS} documents.", None, "documents")
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        if len(body.query) * len(texts) + sum(map(len, texts)) > _MAX_CHARACTERS:
            message = f"The documents, each with the query, may have up to {_MAX_CHARACTERS} characters in all."
            raise HttpError(400, message, None, "documents")

        def item(number: int, score: float) -> dict[str, Any]:
            document = {} if body.return_documents is False else {"document": {"text": texts[number]}}
            return {"index": number, **document, "relevance_score": score}

        def answer(rows: list[Array]) -> Any:
            scores = self._scores(np.stack(rows), body)[:, 0]
            best = np.argsort(-scores, stable=True)[: body.top_n or None].tolist()
            return {"id": _identifier("rerank")}, "results", (item(n, float(scores[n])) for n in best)

        return [(body.query, text) for text in texts], answer

    def _scores(self, logits: Array, body: EncoderRequest) -> Array:
        return logits if body.use_activation is False else self._scorer.scores(logits)


def _single(body: EmbeddingRequest | ClassificationRequest) -> list[Given]:
    if len(texts := listed(body.input, "input")) > _MAX_INPUTS:
        raise HttpError(400, f"A request may have up to {_MAX_INPUTS} inputs.", None, "input")
    return [(text, None) for text in texts]


def _characters(given: Sequence[Given]) -> int:
    return sum(len(text) + len(pair or "") for text, pair in given)


def _identifier(kind: str) -> str:
    return f"{kind}-{random.getrandbits(128):032x}"


def _listing(kind: str) -> dict[str, Any]:
    return {"id": _identifier(kind), "object": "list", "created": int(time.time())}
