"""The routes."""

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from anychip.errors import InputError
from anychip.generation import LLM
from anychip.integrations.server import http_errors, protocol
from anychip.integrations.server.admission import BodyLimiter, Quota
from anychip.integrations.server.completions import CompletionHandler, Reply
from anychip.integrations.server.encoders import ENCODER_ROUTES, EncoderHandler
from anychip.integrations.server.generation_requests import ChatCompletionRequest, CompletionRequest
from anychip.integrations.server.http_errors import HttpError
from anychip.integrations.server.metrics import Metrics
from anychip.integrations.server.streaming import EVENT_HEADERS, event
from anychip.integrations.server.threads import in_thread
from anychip.integrations.server.tokenization import DetokenizeRequest, TokenizationHandler, TokenizeRequest
from anychip.integrations.server.transcriptions import SPEECH_ROUTES, TranscriptionHandler, TranscriptionRequest
from anychip.integrations.server.uploads import UploadReader

# From a body, the number of its API key, and what is undone once it is answered.
_Start = Callable[[Any, int, ExitStack], Awaitable[Reply]]
_SHORT = 4096  # bytes of a body that is parsed sooner than it could be handed to a thread


@dataclass(frozen=True)
class Settings:
    """The server's model names, API keys and limits."""

    names: Sequence[str]  # that the model answers to. Its answers carry the first.
    api_keys: Sequence[str] = ()
    max_queued: int = 1024
    max_body_bytes: int = 1 << 22
    client_timeout: float = 30  # seconds
    allowed_origins: Sequence[str] = ()  # whose pages a browser lets call it
    max_upload_bytes: int = 1 << 27
    max_audio_seconds: float = 3 * 3600


def create_app(model: LLM | EncoderHandler | TranscriptionHandler, settings: Settings) -> Starlette:
    app, name = Starlette(), settings.names[0]
    adapters = model.lora_modules if isinstance(model, LLM) else ()
    if taken := [each for each in adapters if each in settings.names]:
        raise InputError(f"The LoRA adapter {taken[0]!r} has a name of the model itself. Give one of them another.")
    metrics = Metrics(model.stats if isinstance(model, LLM) else None)
    places = settings.max_queued + (model.max_num_seqs if isinstance(model, LLM) else 1)
    queue, intake = (
        Quota(places, "The server's queue is full"),
        BodyLimiter(settings.max_body_bytes, settings.client_timeout),
    )
    card = {"object": "model", "created": int(time.time()), "owned_by": "anychip", "max_model_len": model.max_model_len}

    complete = CompletionHandler(model, name, queue, metrics).start if isinstance(model, LLM) else None
    posts: dict[str, tuple[type[protocol.RequestBody], _Start | None]] = {
        "/v1/completions": (CompletionRequest, complete),
        "/v1/chat/completions": (ChatCompletionRequest, complete),
    }
    starts = model.starts(name, metrics) if isinstance(model, EncoderHandler) else {}
    posts |= {path: (kind, starts.get(kind)) for path, kind in ENCODER_ROUTES.items()}
    words = None
    if not isinstance(model, TranscriptionHandler):
        words = TokenizationHandler(model if isinstance(model, LLM) else model.model.artifact, model.max_model_len)
    posts["/tokenize"] = TokenizeRequest, words.tokenize if words else None
    posts["/detokenize"] = DetokenizeRequest, words.detokenize if words else None
    for path, (kind, start) in posts.items():
        route = _Route(kind, start, settings, adapters, intake, queue, metrics)
        app.add_route(path, route, ["POST"])  # type: ignore[arg-type]

    speech = model if isinstance(model, TranscriptionHandler) else None
    if isinstance(model, LLM) and TranscriptionHandler.suits(model.artifact):
        speech = TranscriptionHandler(model)
    uploads = UploadReader(settings.max_upload_bytes, settings.client_timeout)
    route = _SpeechRoute(TranscriptionRequest, None, settings, adapters, intake, queue, metrics, speech, uploads)
    for path in SPEECH_ROUTES:
        app.add_route(path, route, ["POST"])  # type: ignore[arg-type]

    def described(wanted: str) -> dict[str, Any]:
        return {"id": wanted, **card, **({"parent": name} if wanted in adapters else {})}

    async def models(request: Request) -> Response:
        http_errors.check_key(request, settings.api_keys)
        return JSONResponse({"object": "list", "data": list(map(described, (name, *adapters)))})

    async def one_model(request: Request) -> Response:
        http_errors.check_key(request, settings.api_keys)
        _check_name(wanted := request.path_params["wanted"], settings, adapters)
        return JSONResponse(described(wanted))

    async def tokenizer_info(request: Request) -> Response:
        http_errors.check_key(request, settings.api_keys)
        return JSONResponse(words.info() if words else {})

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def measures(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    gets = {"/v1/models": models, "/v1/models/{wanted:path}": one_model, "/health": health, "/metrics": measures}
    gets["/tokenizer_info"] = tokenizer_info
    for path, endpoint in gets.items():
        app.add_route(path, endpoint, ["GET"])
    for error in (HttpError, HTTPException):
        app.add_exception_handler(error, lambda _, error: HttpError.of(error).response())
    if settings.allowed_origins:
        allowed: Any = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "expose_headers": ["Retry-After"]}
        app.add_middleware(CORSMiddleware, allow_origins=settings.allowed_origins, **allowed)
    return app


def _check_name(name: str | None, settings: Settings, adapters: Sequence[str]) -> None:
    if name and name not in settings.names and name not in adapters:
        known = repr(settings.names[0]) + ", or an adapter that /v1/models lists" * bool(adapters)
        raise HttpError(404, f"There is no model {name!r:.100}. Use {known}.", "model_not_found", "model")


@dataclass
class _Route:
    """Reads a body, and works on it until that is done or the client has gone."""

    kind: type[protocol.RequestBody]
    start: _Start | None
    settings: Settings
    adapters: Sequence[str]
    intake: BodyLimiter
    queue: Quota
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        head: Message = {}
        began = time.monotonic()

        async def noting(message: Message) -> None:
            if "status" in message:
                head.update(message)
            await send(message)

        try:
            await self._answer(Request(scope, receive), noting)
        except asyncio.CancelledError:  # by the server, whose time for draining is up
            refusal = HttpError(503, "The server is shutting down.", "shutting_down")
        except Exception as error:
            refusal = HttpError.of(error)
            traceback.clear_frames(error.__traceback__)  # they hold the body, and may wait long for the collector
        else:
            self.metrics.requests.labels(scope["path"], 200).inc()
            self.metrics.latency.observe(time.monotonic() - began)
            return
        self.metrics.requests.labels(scope["path"], refusal.status).inc()
        with suppress(asyncio.CancelledError):  # the process is ending, and this client does not read
            if not head:
                await refusal.response()(scope, receive, send)
            elif head["headers"] is EVENT_HEADERS:
                await send(event(refusal.body, more=False))

    async def _answer(self, request: Request, send: Send) -> None:
        tenant = http_errors.check_key(request, self.settings.api_keys)
        with ExitStack() as until_answered:
            with ExitStack() as until_started:
                data = await self.intake.read(request, until_started)
                self.queue.take(1, until_answered)
                until_answered.enter_context(_unless_gone(request.receive))
                reply = await self._start(request.scope["path"], data, tenant, until_answered)
            await reply(send)

    async def _start(self, path: str, data: bytearray, tenant: int, until: ExitStack) -> Reply:
        async with self.intake.turn(data):
            body = self._parse(path, data) if len(data) <= _SHORT else await in_thread(self._parse, path, data)
            assert self.start
            return await self.start(body, tenant, until)

    def _parse(self, path: str, data: bytearray) -> protocol.RequestBody:
        body = self.kind.parse(data)
        _check_name(body.model, self.settings, self.adapters)
        if self.start is None:
            raise HttpError(400, f"The model {self.settings.names[0]} does not serve {path}.", None, "model")
        body.check_extras()
        return body


@dataclass
class _SpeechRoute(_Route):
    """A route whose body is a form with a recording."""

    handler: TranscriptionHandler | None
    uploads: UploadReader

    async def _answer(self, request: Request, send: Send) -> None:
        settings, path = self.settings, request.scope["path"]
        tenant, name = http_errors.check_key(request, settings.api_keys), settings.names[0]
        if self.handler is None:
            raise HttpError(400, f"The model {name} does not serve {path}.", None, "model")
        with ExitStack() as until:
            file, fields = await self.uploads.read(request, until)
            self.queue.take(1, until)
            body = TranscriptionRequest.of_form(fields)
            _check_name(body.model, settings, self.adapters)
            body.check_extras()
            until.enter_context(_unless_gone(request.receive))
            given = body, file, SPEECH_ROUTES[path], tenant
            reply = await self.handler.start(*given, name=name, max_seconds=settings.max_audio_seconds, until=until)
            await reply(send)


@contextmanager
def _unless_gone(receive: Receive) -> Iterator[None]:
    """Cancel the work within if the client goes. Once the body has been read, that is all that can be received."""
    task, watching = asyncio.current_task(), asyncio.ensure_future(receive())
    assert task is not None
    working = True
    watching.add_done_callback(lambda _: working and task.cancel())
    try:
        yield
    except asyncio.CancelledError:
        if watching.done() and not task.uncancel():
            raise ClientDisconnect from None
        raise
    finally:
        working = False
        watching.cancel()
