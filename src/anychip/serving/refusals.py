"""Errors in OpenAI's shape, and the limits that keep one request from disturbing the others."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from anychip.errors import AnychipError, InputError
from anychip.progress import log

Body = TypeVar("Body", bound=BaseModel)
_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
GONE = 499  # the status of a request whose client left


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None):
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @staticmethod
    def of(error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, HTTPException):
            return Refusal(error.status_code, f"{error.detail}.")
        if isinstance(error, InputError):
            return Refusal(400, str(error))
        if isinstance(error, ClientDisconnect):
            return Refusal(GONE, "The client has gone.")
        log.error("A request failed: %s", error, exc_info=not isinstance(error, AnychipError))
        return Refusal(500, str(error) if isinstance(error, AnychipError) else "The server failed. Its log says why.")

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def too_long(tokens: str, most: int, param: str) -> Refusal:
    message = f"This model's maximum context length is {most} tokens, and the request has {tokens}."
    return Refusal(400, message, "context_length_exceeded", param)


def check_key(request: Request, keys: Sequence[str]) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = [secrets.compare_digest(given.strip().encode("latin-1"), key.encode()) for key in keys]
    if keys and not (scheme.lower() == "bearer" and any(matches)):
        raise Refusal(401, "The API key is missing or wrong. Send it as: Authorization: Bearer KEY.", "invalid_api_key")


async def read(request: Request, kind: type[Body], most_bytes: int) -> Body:
    too_large = Refusal(413, f"The body has more than {most_bytes} bytes.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            raise too_large
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise Refusal(400, f"{f'{param}: ' if param else ''}{first['msg']}.", None, param) from None


class Queue:
    """Counts the sequences that have been accepted and not yet answered."""

    def __init__(self, most: int):
        self._most, self.count = most, 0

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        if count > self._most:
            raise Refusal(400, f"The request has {count} sequences, and this server takes {self._most} at a time.")
        if self.count + count > self._most:
            raise Refusal(429, "The server's queue is full. Try again shortly.", "queue_full")
        self.count += count
        try:
            yield
        finally:
            self.count -= count
