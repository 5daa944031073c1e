"""Batches across requests: whatever arrives while the model is busy shares its next call."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_Input = TypeVar("_Input", bound=Sized)
_Result = TypeVar("_Result")


@dataclass
class _Job(Generic[_Input, _Result]):
    """One request. Its inputs run longest first, so that those in a batch are of like length."""

    inputs: Sequence[_Input]
    waiting: list[int]  # the numbers of those that have not run, longest last
    future: "asyncio.Future[list[_Result]]"
    results: dict[int, _Result] = field(default_factory=dict)
    error: Exception | None = None


class BatchQueue(Generic[_Input, _Result]):
    """Requests take turns at filling a batch, so a small one never waits for the whole of a large one."""

    def __init__(self, compute: Callable[[list[_Input]], Sequence[_Result]], max_tokens: int):
        """`compute` gives a result for each input. A batch ends once its inputs' lengths add up to `max_tokens`."""
        self._compute, self._max_tokens = compute, max_tokens
        self._jobs: deque[_Job[_Input, _Result]] = deque()
        self._lock, self._busy = threading.Lock(), False
        self._worker = ThreadPoolExecutor(1, "anychip-batches")

    async def results(self, inputs: Sequence[_Input]) -> list[_Result]:
        """If the caller is cancelled, its inputs that have not started are dropped."""
        order = sorted(range(len(inputs)), key=lambda number: len(inputs[number]))
        job: _Job[_Input, _Result] = _Job(inputs, order, asyncio.get_running_loop().create_future())
        with self._lock:
            self._jobs.append(job)
            if not self._busy:
                self._busy = True
                self._worker.submit(self._drain)
        return await job.future

    def close(self) -> None:
        """Wait for the batch that is running."""
        self._worker.shutdown()

    def _drain(self) -> None:
        while batch := self._next_batch():
            jobs = list({id(job): job for job, _ in batch}.values())
            if not self._ran(batch) and len(jobs) > 1:  # one request's fault must not fail the others
                for job in jobs:
                    self._ran([each for each in batch if each[0] is job])
            if ended := [job for job in jobs if job.error or not job.waiting]:
                with suppress(RuntimeError):  # the event loop has closed
                    ended[0].future.get_loop().call_soon_threadsafe(_finish, ended)

    def _next_batch(self) -> list[tuple[_Job[_Input, _Result], int]]:
        batch, tokens = [], 0
        with self._lock:
            while self._jobs and tokens < self._max_tokens:
                job = self._jobs.popleft()
                if job.error or job.future.cancelled():
                    continue
                batch.append((job, number := job.waiting.pop()))
                tokens += len(job.inputs[number])
                if job.waiting:
                    self._jobs.append(job)
            self._busy = bool(batch)
        return batch

    def _ran(self, batch: list[tuple[_Job[_Input, _Result], int]]) -> bool:
        try:
            results = self._compute([job.inputs[number] for job, number in batch])
        except Exception as error:
            for job, _ in batch:
                job.error = error
            return False
        for (job, number), result in zip(batch, results, strict=True):
            job.results[number], job.error = result, None
        return True


def _finish(jobs: list[_Job[_Input, _Result]]) -> None:
    for job in jobs:
        if job.future.cancelled():
            continue
        if job.error:
            job.future.set_exception(job.error)
        else:
            job.future.set_result([job.results[number] for number in range(len(job.inputs))])
