"""Requests to a server with OpenAI's API. Only its address is contacted: no proxy is used, and no redirect followed."""

import asyncio
import json
import re
import socket
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec

from anychip.errors import AnychipError, InputError
from anychip.profiling.load.driver import Clock, Result
from anychip.profiling.load.event_stream import EventStream, ResponseError
from anychip.profiling.load.workload import Request

_VISIBLE = re.compile(r"[!-~]+")
_MAX_MESSAGE = 300  # characters of a server's text
_CONNECT_SECONDS = 30
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]


class _Details(msgspec.Struct):
    cached_tokens: _Count | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: _Count
    completion_tokens: _Count
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Client:
    """A client of `/v1/completions`, with a connection for each request. The requests take turns among `models`."""

    def __init__(
        self, base_url: str, api_key: str | None, models: Sequence[str], sampling: Mapping[str, Any], timeout: float
    ):
        if api_key is not None and not _VISIBLE.fullmatch(api_key):
            raise InputError("An API key must be ASCII, without spaces, and not empty.")
        try:
            url = urlsplit(base_url)
            port = {"http": 80, "https": 443}[url.scheme] if url.port is None else url.port
            if url.scheme not in ("http", "https") or not (url.hostname and _VISIBLE.fullmatch(base_url)):
                raise ValueError
            if "@" in url.netloc or url.query or url.fragment:
                raise ValueError
        except (KeyError, ValueError):  # the URL is not shown, since it may hold a password
            raise InputError("--base-url must be like http://127.0.0.1:8000, with no user or query.") from None
        path = url.path.rstrip("/").removesuffix("/v1") + "/v1/completions"
        self.url, self._host = f"{url.scheme}://{url.netloc}{path}", url.hostname
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._key, self._models, self._sampling, self._timeout = api_key, models, sampling, timeout
        lines = [f"POST {path} HTTP/1.1", f"Host: {url.netloc}", "Content-Type: application/json", "Connection: close"]
        lines += [f"Authorization: Bearer {api_key}"] if api_key else []
        self._head = "\r\n".join([*lines, "Content-Length: "]).encode()
        try:  # so that the name is looked up once
            with socket.create_connection((url.hostname, port), _CONNECT_SECONDS) as probe:
                self._address: tuple[str, int] = probe.getpeername()[:2]
        except (OSError, UnicodeError) as error:
            raise AnychipError(f"Cannot connect to {url.netloc}: {error}.") from error

    async def send(self, request: Request, result: Result, clock: Clock) -> None:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                await self._exchange(self._body(request), EventStream(partial(_record, result), clock))
            if not result.times:
                raise ResponseError("the stream has no tokens")
            if not result.output_tokens:
                raise ResponseError("the stream has no usage, so its tokens cannot be counted")
        except ResponseError as error:
            result.error = self._shown(f"{error}: {_message(error.body)}" if error.body.strip() else str(error))
        except OSError as error:
            result.error = f"no answer within {self._timeout:g} s" if limit.expired() else str(error) or repr(error)

    def _body(self, request: Request) -> bytes:
        body = {"model": self._models[request.number % len(self._models)]} if self._models else {}
        own = {"prompt": request.prompt.tolist(), "max_tokens": request.max_tokens, "cache_salt": request.cache_salt}
        fixed = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        return msgspec.json.encode({**body, **self._sampling, **own, **fixed})

    async def _exchange(self, body: bytes, stream: EventStream) -> None:
        loop, name = asyncio.get_running_loop(), self._host if self._tls else None
        try:
            transport, _ = await loop.create_connection(
                lambda: stream, *self._address, ssl=self._tls, server_hostname=name
            )
        except BaseException:
            stream.ended.cancel()  # or asyncio would log its end
            raise
        try:
            transport.write(b"%b%d\r\n\r\n%b" % (self._head, len(body), body))
            await stream.ended
        finally:
            transport.abort()

    def _shown(self, text: str) -> str:
        """A server may repeat the key."""
        for spelling in (json.dumps(self._key)[1:-1], self._key) if self._key else ():
            text = text.replace(spelling, "***")
        return text[:_MAX_MESSAGE]


def _record(result: Result, data: bytes, now: float) -> None:
    try:
        event = _decode(data)
    except (ValueError, RecursionError):
        raise ResponseError("an event is not a completion", data) from None
    if event.error is not None:
        raise ResponseError("the stream failed", data)
    if event.choices:
        result.times.append(now)
    if usage := event.usage:
        result.input_tokens, result.output_tokens = usage.prompt_tokens, usage.completion_tokens
        result.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0


def _message(body: bytes) -> str:
    """That of an error in OpenAI's format, or else all of it."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if isinstance(message := json.loads(body)["error"]["message"], str):
            return message
    return body.decode(errors="replace").strip()
