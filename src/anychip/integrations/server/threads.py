"""Work that would hold up the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.concurrency import run_in_threadpool

_T = TypeVar("_T")


async def in_thread(function: Callable[..., _T], *args: Any) -> _T:
    """A thread cannot be stopped, so a caller that is cancelled waits for it, and keeps its place in every limit."""
    running = asyncio.ensure_future(run_in_threadpool(function, *args))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise
