"""The continuous batching loop. It has a thread of its own for as long as there are requests.

Each turn schedules a step and starts it, and then hands out the results of the one before while the device works.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from anychip.core import paging
from anychip.errors import AnychipError, DeviceError
from anychip.generation.outputs import Completion
from anychip.generation.request import Request
from anychip.generation.scheduler import Scheduler
from anychip.runtime.stepper import Stepper, Ticket
from anychip.support import forks
from anychip.support.progress import log

_THREAD = "anychip-engine"


@dataclass(frozen=True)
class Stats:
    """A snapshot of the engine's queues and of its KV cache."""

    running: int
    waiting: int
    pages: int
    free_pages: int  # with those that are kept only in case their prefix comes again
    preemptions: int
    steps: int


class Engine:
    """The engine that runs the steps of all requests, and streams their tokens."""

    def __init__(self, stepper: Stepper, scheduler: Callable[[], Scheduler]):
        self._stepper, self._new_scheduler, self._scheduler = stepper, scheduler, scheduler()
        self._lock, self._steps = threading.Lock(), 0
        self._arriving: list[Request] = []
        self._leaving: list[Request] = []
        self._thread: threading.Thread | None = None
        self._closed = False
        forks.watch(self)

    def forked(self) -> None:
        forks.leak(self)
        self._lock, self._thread = threading.Lock(), None

    def submit(self, requests: list[Request]) -> None:
        if self._stepper.inherited:
            raise DeviceError("This LLM was made before the process forked. Make it after the fork.")
        with self._lock:
            if self._closed:
                raise AnychipError("This model is closed. Load it again.")
            self._arriving += requests
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name=_THREAD)
                self._thread.start()

    def cancel(self, requests: list[Request]) -> None:
        with self._lock:
            self._leaving += [request for request in requests if not request.ended]

    def close(self) -> None:
        with self._lock:
            self._closed, thread = True, self._thread
        if thread:
            thread.join()
        if not self._stepper.inherited:
            self._stepper.allocate([])

    def stats(self) -> Stats:
        scheduler = self._scheduler
        counts = len(scheduler.running), len(scheduler.waiting) + len(self._arriving)
        return Stats(*counts, scheduler.cache.count, scheduler.cache.free, scheduler.preemptions, self._steps)

    def _work(self) -> None:
        in_flight: tuple[list[Request], Ticket] | None = None
        while self._drain_queues(busy=in_flight is not None):
            try:
                if self._closed or _is_exiting():
                    raise AnychipError("The model was closed.")
                if in_flight and any(each.reads_tokens for each in in_flight[0]):
                    self._process_outputs(*in_flight)
                    in_flight = None
                before, in_flight = in_flight, self._start()
                if before:
                    self._process_outputs(*before)
            except Exception as error:
                in_flight = None
                self._abort_all(error)

    def _drain_queues(self, busy: bool) -> bool:
        """Whether there is still work."""
        with self._lock:
            scheduler = self._scheduler
            for request in self._arriving:
                scheduler.add(request)
            for request in self._leaving:
                self._finish(request)
            self._arriving, self._leaving = [], []
            if not (busy or scheduler.running or scheduler.waiting):
                self._thread = None
            return self._thread is not None

    def _start(self) -> tuple[list[Request], Ticket] | None:
        step = self._scheduler.schedule()
        for sequence, error in step.refused:
            self._notify(cast(Request, sequence), error)
        if not step.chunks:
            return None
        requests = cast(list[Request], step.sampled)
        rows = [request.sampling_row(request.length - 1) for request in requests]
        self._steps += 1
        return requests, self._stepper.start(paging.make_batch(step.chunks, rows))

    def _process_outputs(self, requests: list[Request], ticket: Ticket) -> None:
        choices, reading = ticket(), [request.reads_logits and not request.ended for request in requests]
        logits = self._stepper.logits() if any(reading) else None
        for row, request in enumerate(requests):
            own = logits[row] if logits is not None and reading[row] else None
            if not request.ended and (output := request.advance(choices[row], own, self._scheduler)):
                self._notify(request, output)

    def _notify(self, request: Request, output: Completion | Exception) -> None:
        if isinstance(output, Exception) or output.finish_reason:
            self._finish(request)
        try:
            request.listener(output)
        except Exception:
            log.debug("A request's listener failed", exc_info=True)
            self._finish(request)

    def _finish(self, request: Request) -> None:
        for each in () if request.ended else request.family:
            each.ended = True
            self._scheduler.remove(each)

    def _abort_all(self, error: Exception) -> None:
        """Fail every request. What the failed step left in the cache is unknown, so nothing there is used again."""
        self._stepper.settle()
        old, self._scheduler = self._scheduler, self._new_scheduler()
        self._scheduler.preemptions = old.preemptions
        for request in cast(list[Request], [*old.running, *old.waiting]):
            if not request.ended:
                for each in request.family:
                    each.ended = True
                with suppress(Exception):
                    request.listener(error)


def _is_exiting() -> bool:
    """Whether the interpreter waits only for engines, and so nobody is left to listen."""
    main = threading.main_thread()
    others = (each for each in threading.enumerate() if each is not main and not each.daemon)
    return not main.is_alive() and all(each.name == _THREAD for each in others)
