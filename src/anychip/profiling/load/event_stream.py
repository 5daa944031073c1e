"""The client's end of one HTTP/1.1 response with server-sent events.

asyncio has no HTTP client, and a thread for each of thousands of streams would disturb the times that are measured.
"""

import asyncio
import http.client
import io
import re
from collections.abc import Callable

from anychip.profiling.load.driver import Clock

_MAX_BYTES = 1 << 22  # of the headers, of a line, or of a body that is not a stream


class ResponseError(Exception):
    """A response that is not the stream that was asked for."""

    def __init__(self, what: str, body: bytes = b""):
        super().__init__(what)
        self.body = body


class EventStream(asyncio.Protocol):
    """It gives `on_event` each event's data and time, until `[DONE]`. Any other end is an exception of `ended`."""

    def __init__(self, on_event: Callable[[bytes, float], None], clock: Clock):
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._on_event, self._clock = on_event, clock
        self._raw, self._body = b"", b""  # what has not been used, before and after the chunks' frames are taken off
        self._status, self._streams, self._chunked = 0, False, False
        self._left: int | None = None  # bytes, of this chunk or of the whole body

    def data_received(self, data: bytes) -> None:
        now = self._clock()
        if self.ended.done():
            return
        self._raw += data
        try:
            whole = (self._status or self._read_head()) and (self._read_chunks() if self._chunked else self._read_all())
            if self._streams and self._read_events(now):
                self.ended.set_result(None)
            elif whole:
                self.connection_lost(None)
            elif len(self._raw) + len(self._body) > _MAX_BYTES:
                raise ResponseError("the response is too long")
        except (ResponseError, ValueError, http.client.HTTPException) as error:
            self.ended.set_exception(error if isinstance(error, ResponseError) else ResponseError("broken HTTP"))

    def connection_lost(self, exc: Exception | None) -> None:
        if self.ended.done():
            return
        if self._status and not self._streams:
            what = f"HTTP {self._status}" + ", but not a stream of events" * (self._status == 200)
            self.ended.set_exception(ResponseError(what, self._body))
        else:
            self.ended.set_exception(exc or ResponseError("the response ended early"))

    def _read_head(self) -> bool:
        head, found, rest = self._raw.partition(b"\r\n\r\n")
        if not found:
            return False
        if not (line := re.match(rb"HTTP/1\.[01] ([1-5]\d\d)[^\n]*\n?", head)):
            raise ResponseError("the response is not HTTP")
        headers = http.client.parse_headers(io.BytesIO(head[line.end() :]))
        self._raw, self._status = rest, int(line[1])
        self._streams = self._status == 200 and headers.get_content_type() == "text/event-stream"
        self._chunked = headers.get("Transfer-Encoding", "").lower() == "chunked"
        if not self._chunked and (length := headers.get("Content-Length", "")).isdecimal():
            self._left = int(length)
        return True

    def _read_all(self) -> bool:
        """Whether the body is whole."""
        self._body, count, self._raw = self._body + self._raw, len(self._raw), b""
        if self._left is not None:
            self._left -= count
        return self._left is not None and self._left <= 0

    def _read_chunks(self) -> bool:
        """Whether the body is whole."""
        raw, at = self._raw, 0
        while at < len(raw):
            if self._left:
                taken = raw[at : at + self._left]
                self._body, self._left, at = self._body + taken, self._left - len(taken), at + len(taken)
            elif not (end := raw.find(b"\n", at) + 1):
                break
            else:
                size, at = raw[at:end].partition(b";")[0].strip(), end
                if not size:  # the end of the chunk before
                    continue
                if not size.isalnum():
                    raise ValueError
                if not (left := int(size, 16)):
                    return True
                self._left = left
        self._raw = raw[at:]
        return False

    def _read_events(self, now: float) -> bool:
        """Whether the last one has come."""
        *lines, self._body = self._body.split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                if (data := line[5:].strip()) == b"[DONE]":
                    return True
                self._on_event(data, now)
        return False
