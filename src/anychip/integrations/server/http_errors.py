"""Errors in OpenAI's shape."""

import secrets
from collections.abc import Sequence
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from anychip.errors import AnychipError, InputError
from anychip.support.progress import log

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_GONE = 499  # the status of a request whose client left


class HttpError(Exception):
    """An error that becomes an HTTP response."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None):
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @staticmethod
    def of(error: Exception) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, HTTPException):
            return HttpError(error.status_code, f"{error.detail}.")
        if isinstance(error, InputError):
            return HttpError(400, str(error))
        if isinstance(error, ClientDisconnect):
            return HttpError(_GONE, "The client has gone.")
        log.error("A request failed: %s", error, exc_info=not isinstance(error, AnychipError))
        return HttpError(500, "The server failed. Its log says why.")  # the cause may name the server's files

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def too_long(tokens: str, maximum: int, param: str) -> HttpError:
    message = f"This model's maximum context length is {maximum} tokens, and the request has {tokens}."
    return HttpError(400, message, "context_length_exceeded", param)


def check_key(request: Request, keys: Sequence[str]) -> int:
    """Check the API key. Returns which of `keys` the request has, or 0 if none is needed."""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = [secrets.compare_digest(given.strip().encode("latin-1"), key.encode()) for key in keys]
    if keys and not (scheme.lower() == "bearer" and any(matches)):
        raise HttpError(
            401, "The API key is missing or wrong. Send it as: Authorization: Bearer KEY.", "invalid_api_key"
        )
    return matches.index(True) if keys else 0
