"""How much of its clients' requests the server holds, and works on, at one time."""

import asyncio
from contextlib import ExitStack

from starlette.requests import Request

from anychip.integrations.server.http_errors import HttpError

_SMALL = 1 << 15  # bytes of a body that is never turned away, or kept waiting, for the sake of large ones
_BODIES = 16  # of the largest size, that may be held at once


class Quota:
    """A limited resource that requests hold shares of."""

    def __init__(self, size: int, when_full: str):
        self.size, self._when_full, self._taken = size, when_full, 0

    def take(self, count: int, until: ExitStack) -> None:
        if self._taken + count > self.size:
            raise HttpError(429, f"{self._when_full}. Try again shortly.", "queue_full")
        self._taken += count
        until.callback(self._give_back, count)

    def _give_back(self, count: int) -> None:
        self._taken -= count


class BodyLimiter:
    """The limits on the request bodies that are held and parsed at one time.

    A body is kept as bytes until its turn, since parsing and tokenizing take up to a hundred times the memory.
    """

    def __init__(self, max_body_bytes: int, seconds: float):
        self._max_body_bytes, self._seconds = max_body_bytes, seconds
        self._bytes = Quota(_BODIES * max_body_bytes, "The server is busy with other large requests")
        self._small_turns, self._large_turns = asyncio.Semaphore(16), asyncio.Semaphore(2)

    async def read(self, request: Request, until: ExitStack) -> bytearray:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        until.callback(body.clear)
        try:
            async with asyncio.timeout(self._seconds):
                async for chunk in request.stream():
                    self._check_size(size := len(body) + len(chunk))
                    if size > _SMALL:
                        self._bytes.take(size - max(len(body), _SMALL), until)
                    body += chunk
        except TimeoutError:
            raise HttpError(408, f"The body did not arrive in {self._seconds:g} seconds.", "request_timeout") from None
        return body

    def turn(self, body: bytearray) -> asyncio.Semaphore:
        return self._small_turns if len(body) <= _SMALL else self._large_turns

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise HttpError(413, f"The body has more than {self._max_body_bytes} bytes.", "request_too_large")
