"""Limits on connections, which uvicorn would keep for as long as a client likes."""

import asyncio
from collections import deque
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_MAX_HEAD = 1 << 16


class Connection(HttpToolsProtocol):
    """An HTTP connection with timeouts.

    A client has `seconds` to send a request's headers, and as long to take each part of an answer.

    Beyond `max_connections`, a new connection replaces the one that has waited longest for a whole request.
    """

    def __init__(self, *, seconds: float, max_connections: int, **arguments: Any):
        super().__init__(**arguments)
        self._seconds, self._max_connections = seconds, max_connections
        self._reading = self.loop.call_later(seconds, self._close_if_idle)
        self._writing: asyncio.TimerHandle | None = None
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._overhead = 0  # bytes that have come since the last of a body

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` is told of any byte that the client leaves
        if len(self.connections) > self._max_connections:
            waiting = (each for each in self.connections if isinstance(each, Connection) and each._awaits_request)
            min(waiting, key=lambda each: each._reading.when(), default=self).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()
        self._reading.cancel()
        if self._writing:
            self._writing.cancel()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._overhead += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        else:
            if self._overhead > _MAX_HEAD:  # the parser has no limit of its own
                self.send_400_response(f"The headers have more than {_MAX_HEAD} bytes.")

    def _parse(self, data: bytes) -> None:
        """httptools 0.9 stops at an offer to change protocols, as Java's client makes, and so loses the body."""
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                if (method := self.parser.get_method()) == b"CONNECT":
                    raise httptools.HttpParserError from offer
                lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
                lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                self.parser = httptools.HttpRequestParser(self)
                data = b"\r\n".join([*lines, b"", data[offer.args[0] :]])

    def on_headers_complete(self) -> None:
        self._overhead = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._overhead = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        self._reading.cancel()
        self._reading = self.loop.call_later(self._seconds, self._close_if_idle)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing = self.loop.call_later(self._seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing:
            self._writing.cancel()

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    @property
    def _awaits_request(self) -> bool:
        return (self._is_idle or self.cycle.more_body) and not self.transport.is_closing()

    def _close_if_idle(self) -> None:
        """Close an idle connection. That includes a client that goes on sending a body which has been refused."""
        if self._is_idle:
            self.transport.close()
