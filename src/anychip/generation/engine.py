"""The continuous batching loop. It has a thread of its own for as long as there are requests.

Each turn schedules a step and starts it, and then hands out the results of the one before while the device works.
The masks of structured output follow from those results, so a step gets its masks then, just before it samples.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from anychip.core import paging
from anychip.core.dtypes import Array
from anychip.errors import AnychipError, DeviceError, InputError
from anychip.generation.outputs import Completion
from anychip.generation.request import Request
from anychip.generation.scheduler import Scheduler, Scored
from anychip.generation.speculation.speculator import Speculator
from anychip.generation.structured.matcher import masks_of
from anychip.runtime.stepper import Stepper, Ticket
from anychip.support import forks
from anychip.support.progress import log

_THREAD = "anychip-engine"
_MANY = 256  # sequences
_NOT_FINITE = "The model's logits are not finite. Compile it with a wider dtype."


@dataclass(frozen=True)
class Stats:
    """A snapshot of the engine's queues and of its KV cache."""

    running: int
    waiting: int
    pages: int
    free_pages: int  # with those that are kept only in case their prefix comes again
    preemptions: int
    steps: int
    draft_tokens: int = 0  # that speculation has had verified
    accepted_tokens: int = 0  # of those


class _Step(NamedTuple):
    """A step that has been started."""

    requests: list[Request]  # that it samples for
    rows: list[int]  # the first of each
    scored: list[Scored]
    ticket: Ticket


class Engine:
    """The engine that runs the steps of all requests, and streams their tokens."""

    def __init__(self, stepper: Stepper, scheduler: Scheduler, speculator: Speculator | None = None):
        self._stepper, self._scheduler = stepper, scheduler
        self._lock, self._speculator = threading.Lock(), speculator
        self._steps = self._drafted = self._accepted = 0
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
            if self._speculator:
                self._speculator.proposer.close()

    def stats(self) -> Stats:
        scheduler = self._scheduler
        counts = len(scheduler.running), len(scheduler.waiting) + len(self._arriving)
        totals = scheduler.preemptions, self._steps, self._drafted, self._accepted
        return Stats(*counts, scheduler.cache.count, scheduler.cache.free, *totals)

    def _work(self) -> None:
        in_flight: _Step | None = None
        while self._drain_queues(busy=in_flight is not None):
            try:
                if self._closed or _is_exiting():
                    raise AnychipError("The model was closed.")
                if in_flight and self._must_wait(in_flight.requests):
                    self._process_outputs(in_flight)
                    in_flight = None
                if self._speculator and not in_flight:
                    self._speculator.draft(cast(list[Request], self._scheduler.running))
                with _without_gc() if len(self._scheduler.running) > _MANY else nullcontext():
                    finish = self._start()
                if in_flight:
                    self._process_outputs(in_flight)
                in_flight = finish() if finish else None
            except Exception as error:
                in_flight = None
                self._abort_all(error)

    def _must_wait(self, requests: list[Request]) -> bool:
        """Whether the next step depends on the tokens that these are getting."""
        if any(each.drafts or each.reads_tokens for each in requests):
            return True
        return self._speculator is not None and self._speculator.is_keen(requests)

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

    def _start(self) -> Callable[[], _Step] | None:
        """Start the next step. The function is for when the last one's results are in, and gives it any masks."""
        step = self._scheduler.schedule()
        for sequence, error in step.refused:
            self._notify(cast(Request, sequence), error)
        if not step.chunks:
            return None
        requests = cast(list[Request], step.sampled)
        rows = []
        for request in requests:
            rows.append(request.sampling_row(position := request.length - 1))
            if drafts := request.drafts:
                rows += [request.sampling_row(position + n, drafts[:n]) for n in range(1, len(drafts) + 1)]
        for sequence, positions, row in step.scored:
            rows[row:row] = cast(Request, sequence).scoring_rows(positions)
        self._steps += 1
        batch, firsts = paging.make_batch(step.chunks, rows), [request.row for request in requests]
        if not (answers := [each for each in requests if each.matcher and not each.reads_logits]):
            ticket = self._stepper.start(batch)
            return lambda: _Step(requests, firsts, step.scored, ticket)
        masked = np.zeros(len(rows), bool)
        masked[[each.row + n for each in answers for n in range(1 + len(each.drafts))]] = True
        sample = self._stepper.begin(paging.with_mask_numbers(batch, masked))
        pending = [(each.matcher, each.drafts) for each in answers if each.matcher]
        return lambda: _Step(requests, firsts, step.scored, sample(masks_of(pending)))

    def _process_outputs(self, step: _Step) -> None:
        choices = step.ticket()
        logits: Any = None
        broken = {*np.flatnonzero(np.isnan(choices.view(np.float32)[:, 1])).tolist()}
        for sequence, positions, first in step.scored:
            if not (request := cast(Request, sequence)).ended:
                request.score(positions, choices[first : first + len(positions)])
                if not broken.isdisjoint(range(first, first + len(positions))):
                    self._notify(request, DeviceError(_NOT_FINITE))
        for request, first in zip(step.requests, step.rows, strict=True):
            rows = range(first, end := first + 1 + len(request.drafts))
            if request.drafts and not request.ended:
                rows = rows[: 1 + self._verify(request, choices[rows.start : end, 0])]
            for row in rows:
                if request.ended:
                    break
                if (reads := request.reads_logits) and logits is None:
                    logits = self._stepper.logits()
                if row in broken:
                    self._notify(request, DeviceError(_NOT_FINITE))
                elif output := self._advance(request, choices[row], logits[row] if reads else None):
                    self._notify(request, output)

    def _advance(self, request: Request, choice: Array, logits: Array | None) -> Completion | Exception | None:
        try:
            return request.advance(choice, logits, self._scheduler)
        except InputError as error:  # its grammar has failed, which is no harm to the others
            return error

    def _verify(self, request: Request, sampled: Array) -> int:
        """Accept drafts while each is the token that was sampled in its place. So they change no token."""
        drafts, request.drafts = request.drafts, []
        accepted = next((n for n, draft in enumerate(drafts) if draft != sampled[n]), len(drafts))
        self._scheduler.cache.rewind(request, len(request.tokens) + accepted)
        request.length += accepted
        self._drafted, self._accepted = self._drafted + len(drafts), self._accepted + accepted
        assert self._speculator is not None
        self._speculator.proposer.verified(request, len(drafts), accepted)
        return accepted

    def _notify(self, request: Request, output: Completion | Exception) -> None:
        if isinstance(output, Exception):
            self._finish(request)
        elif output.finish_reason:
            self._scheduler.answer_lengths.add(len(request.tokens) - request.prompt)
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
            if self._speculator:
                self._speculator.proposer.forget(each)

    def _abort_all(self, error: Exception) -> None:
        """Fail every request. What the failed step left in the cache is unknown, so nothing there is used again."""
        self._stepper.settle()
        if self._speculator:
            self._speculator.proposer.reset()
        old, self._scheduler = self._scheduler, self._scheduler.emptied()
        for request in cast(list[Request], [*old.running, *old.waiting]):
            if not request.ended:
                for each in request.family:
                    each.ended = True
                with suppress(Exception):
                    request.listener(error)


@contextmanager
def _without_gc() -> Iterator[None]:
    """Planning a large step makes thousands of tuples. They die with it, but would first set off full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_exiting() -> bool:
    """Whether the interpreter waits only for engines, and so nobody is left to listen."""
    main = threading.main_thread()
    others = (each for each in threading.enumerate() if each is not main and not each.daemon)
    return not main.is_alive() and all(each.name == _THREAD for each in others)
