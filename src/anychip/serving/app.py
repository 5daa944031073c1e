"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from anychip.generation import LLM
from anychip.serving import bodies, refusals
from anychip.serving.completions import Completer, event
from anychip.serving.embeddings import Embedder
from anychip.serving.metrics import Metrics
from anychip.serving.refusals import Queue, Refusal

_Work = Callable[[Any, Scope, Receive, Send], Awaitable[None]]
_MOST_INPUTS = 2048  # of one request for embeddings


@dataclass(frozen=True)
class Settings:
    names: Sequence[str]  # that the model answers to. Its answers carry the first.
    api_keys: Sequence[str] = ()
    max_queued: int = 1024
    max_body_bytes: int = 1 << 22


def create_app(model: LLM | Embedder, settings: Settings) -> FastAPI:
    app, name = FastAPI(title="anychip", openapi_url=None), settings.names[0]
    metrics = Metrics(model.stats if isinstance(model, LLM) else None)
    queue = Queue(settings.max_queued + (model.max_num_seqs if isinstance(model, LLM) else 1))
    card = {"object": "model", "created": int(time.time()), "owned_by": "anychip", "max_model_len": model.max_model_len}

    async def embed(body: bodies.Embedding, scope: Scope, receive: Receive, send: Send) -> None:
        assert isinstance(model, Embedder)
        if len(bodies.listed(body.input, "input")) > _MOST_INPUTS:
            raise Refusal(400, f"A request may have up to {_MOST_INPUTS} inputs.", None, "input")
        with queue.holding(1):
            answer = await model.answer(body, name)
        metrics.count(answer["usage"]["prompt_tokens"])
        await JSONResponse(answer)(scope, receive, send)

    complete = Completer(model, name, queue, metrics).answer if isinstance(model, LLM) else None
    posts: dict[str, tuple[type[bodies.Body], _Work | None]] = {
        "/v1/completions": (bodies.Completing, complete),
        "/v1/chat/completions": (bodies.Chatting, complete),
        "/v1/embeddings": (bodies.Embedding, None if complete else embed),
    }
    for path, (kind, work) in posts.items():
        app.add_route(path, _Route(kind, work, settings, metrics), ["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        refusals.check_key(request, settings.api_keys)
        return JSONResponse({"object": "list", "data": [{"id": name, **card}]})

    @app.get("/v1/models/{wanted:path}")
    async def one_model(request: Request, wanted: str) -> Response:
        refusals.check_key(request, settings.api_keys)
        _check_name(wanted, settings)
        return JSONResponse({"id": wanted, **card})

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def measures() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for error in (Refusal, HTTPException):
        app.add_exception_handler(error, lambda _, error: Refusal.of(error).response())
    return app


def _check_name(name: str | None, settings: Settings) -> None:
    if name and name not in settings.names:
        raise Refusal(404, f"There is no model {name!r:.100}. Use {settings.names[0]!r}.", "model_not_found", "model")


@dataclass
class _Route:
    """Reads a body, and works on it until that is done or the client has gone."""

    kind: type[bodies.Body]
    work: _Work | None
    settings: Settings
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        statuses, start = list[int](), time.monotonic()

        async def noting(message: Message) -> None:
            statuses.extend([message["status"]] if "status" in message else [])
            await send(message)

        try:
            request = Request(scope, receive)
            refusals.check_key(request, self.settings.api_keys)
            body = await refusals.read(request, self.kind, self.settings.max_body_bytes)
            _check_name(body.model, self.settings)
            if self.work is None:
                raise Refusal(400, f"The model {self.settings.names[0]} does not serve {scope['path']}.", None, "model")
            body.check_extras()
            if not await _unless_gone(partial(self.work, body, scope, receive, noting), receive):
                statuses.append(refusals.GONE)
        except asyncio.CancelledError:  # by the server, whose time for draining is up
            refusal = Refusal(503, "The server is shutting down.", "shutting_down")
            await (send(event(refusal.body, more=False)) if statuses else refusal.response()(scope, receive, noting))
        except Exception as error:
            await Refusal.of(error).response()(scope, receive, noting)
        self.metrics.requests.labels(scope["path"], statuses[-1]).inc()
        if statuses[-1] == 200:
            self.metrics.latency.observe(time.monotonic() - start)


async def _unless_gone(work: Callable[[], Awaitable[None]], receive: Receive) -> bool:
    """Whether it was finished. Once the body has been read, all that can be received is the end of the connection."""
    working, watching = asyncio.ensure_future(work()), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
    await asyncio.wait([working])
    if not working.cancelled():
        working.result()
    return not working.cancelled()
