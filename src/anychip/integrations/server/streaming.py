"""Answers as JSON. An iterator stands for a list that may be long, whose items are made as they are sent."""

import asyncio
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from starlette.types import Message, Send

EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_CHUNK = 1 << 18  # characters
_WRITER = ThreadPoolExecutor(1, "anychip-json")  # more threads would only take the GIL from the event loop
_whole = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_event = json.JSONEncoder(separators=(",", ":"), default=list).encode


def event(data: Any, more: bool = True) -> Message:
    """One of a stream's server-sent events."""
    return _part(f"data: {data if isinstance(data, str) else _event(data)}\n\n".encode(), more)


async def send_json(value: Any, send: Send) -> None:
    """A long answer is never in memory whole, and goes without a length."""
    loop, fragments = asyncio.get_running_loop(), _fragments(value)
    chunk, more = await loop.run_in_executor(_WRITER, _next_chunk, fragments)
    await send(_head(None if more else chunk))
    while more:
        await send(_part(chunk, True))
        chunk, more = await loop.run_in_executor(_WRITER, _next_chunk, fragments)
    await send(_part(chunk, False))


async def send_short_json(value: Any, send: Send) -> None:
    """An answer that is written sooner than it could be handed to a thread. Its numbers must be finite."""
    await send(_head(body := msgspec.json.encode(value)))
    await send(_part(body, False))


def _head(whole: bytes | None) -> Message:
    length = [] if whole is None else [(b"content-length", b"%d" % len(whole))]
    return {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json"), *length]}


def _part(body: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": more}


def _next_chunk(fragments: Iterator[str]) -> tuple[bytes, bool]:
    """The next bytes to send, and whether more may follow."""
    taken, size = [], 0
    while size < _CHUNK and (fragment := next(fragments, None)) is not None:
        taken.append(fragment)
        size += len(fragment)
    return "".join(taken).encode(), size >= _CHUNK


def _fragments(value: Any) -> Iterator[str]:
    if not _is_lazy(value):
        yield _whole(value)
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{_whole(key)}:"
            yield from _fragments(item)
        yield "}"
    else:
        yield "["
        for number, item in enumerate(value):
            yield "," if number else ""
            yield from _fragments(item)
        yield "]"


def _is_lazy(value: Any) -> bool:
    return any(map(_is_lazy, value.values())) if isinstance(value, dict) else isinstance(value, Iterator)
