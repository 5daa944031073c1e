"""Send requests as they arrive, and record when their tokens come."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from anychip.profiling.load.workload import Request

Clock = Callable[[], float]
_BURST = 64  # requests that are started before the earlier ones get a turn


@dataclass
class Result:
    """What became of one request. The times are the clock's."""

    arrival: float
    times: list[float] = field(default_factory=list)  # of the answer's pieces, each with one token or more
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


# It fills in the result, and returns when the request has ended. A failure is the result's `error`.
Send = Callable[[Request, Result, Clock], Awaitable[None]]


async def drive(
    requests: Sequence[Request], send: Send, max_concurrency: int | None = None,
    clock: Clock = time.perf_counter, sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
) -> tuple[list[Result], float]:  # fmt: skip
    """Each request's result, and the seconds that all took. A request that is sent late keeps its arrival."""
    results: list[Result] = []
    places: asyncio.Queue[float] = asyncio.Queue()  # each with the time since which it is free
    start = end = clock()
    for _ in range(min(max_concurrency or len(requests), len(requests))):
        places.put_nowait(start)

    async def run(request: Request, result: Result) -> None:
        nonlocal end
        await send(request, result, clock)
        ended = result.times[-1] if result.error is None else clock()
        end = max(end, ended)
        places.put_nowait(ended)

    async with asyncio.TaskGroup() as running:
        for request in requests:
            while request.arrival and (wait := start + request.arrival - clock()) > 0:
                await sleep(wait)
            free = await places.get()
            results.append(Result(free if request.arrival is None else start + request.arrival))
            running.create_task(run(request, results[-1]))
            if len(results) % _BURST == 0:
                await sleep(0)
    return results, end - start
