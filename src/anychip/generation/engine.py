"""The continuous batching loop. It has a thread of its own for as long as there are requests.

Each turn schedules a step and starts it, and then hands out the results of the one before while the device works.
"""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import numpy as np

from anychip.core import paging, sampling
from anychip.core.dtypes import Array
from anychip.errors import AnychipError, DeviceError
from anychip.generation.detokenizer import IncrementalDetokenizer
from anychip.generation.outputs import Completion, Logprob
from anychip.generation.sampling_params import SamplingParams
from anychip.generation.scheduler import Scheduler, Sequence
from anychip.runtime.stepper import Stepper, Ticket
from anychip.support import forks
from anychip.support.progress import log

_THREAD = "anychip-engine"
Listener = Callable[[Completion | Exception], object]


class Request(Sequence):
    """A sequence with its sampling parameters and its text.

    Its listener is called on the engine's thread, with each piece or with what went wrong.
    """

    def __init__(
        self, prompt: list[int], limit: int, options: SamplingParams, text: IncrementalDetokenizer, listener: Listener
    ):
        super().__init__(list(prompt), limit, options.cache_salt or "")
        self.prompt, self.options, self.text, self.listener = len(prompt), options, text, listener
        self.ended = False

    def resample(self, logits: Array) -> Array:
        """Sample its next token on the host, through its logits warpers."""
        assert self.options.cutoffs is not None
        batch = paging.make_batch(
            [], [self.options.sampling_row(self.tokens, self.prompt, len(self.tokens) - self.prompt)]
        )
        return sampling.sample_tokens(logits[None], batch.settings, batch.edits, self.options.cutoffs.kept)

    def accept(self, token: int, choice: Array, logprob: float) -> Completion:
        self.tokens.append(token)
        options, full, logprobs = self.options, len(self.tokens) == self.limit, None
        ends = token in options.stop_token_ids
        text = self.text.add(None if ends else token, ends or full)
        if options.logprobs is not None:
            top = choice[2 : 2 + 2 * options.logprobs]
            pairs = zip(top[::2].tolist(), top[1::2].view(np.float32).tolist(), strict=True)
            logprobs = [Logprob(token, logprob, dict(pairs))]
        reason = "stop" if ends or self.text.stopped else "length" if full else None
        return Completion(text, [token], reason, logprobs, self.prompt, self.num_cached_tokens or 0)  # type: ignore[arg-type]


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
            self._stepper.allocate(0)

    def stats(self) -> Stats:
        scheduler = self._scheduler
        counts = len(scheduler.running), len(scheduler.waiting) + len(self._arriving)
        return Stats(*counts, scheduler.pages.count, scheduler.pages.free, scheduler.preemptions, self._steps)

    def _work(self) -> None:
        in_flight: tuple[list[Request], Ticket] | None = None
        while self._drain_queues(busy=in_flight is not None):
            try:
                if self._closed or _is_exiting():
                    raise AnychipError("The model was closed.")
                # Their next step needs their last tokens on the host.
                if in_flight and any(each.options.penalises or each.options.cutoffs for each in in_flight[0]):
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
        if not step.chunks:
            return None
        requests = cast(list[Request], step.sampled)
        rows = [each.options.sampling_row(each.tokens, each.prompt, each.length - 1 - each.prompt) for each in requests]
        self._steps += 1
        return requests, self._stepper.start(paging.make_batch(step.chunks, rows))

    def _process_outputs(self, requests: list[Request], ticket: Ticket) -> None:
        choices = ticket()
        if rows := [row for row, request in enumerate(requests) if request.options.cutoffs and not request.ended]:
            choices, logits = choices.copy(), self._stepper.logits()
            choices[rows] = np.concatenate([requests[row].resample(logits[row]) for row in rows])
        tokens, logprobs = choices[:, 0].tolist(), choices.view(np.float32)[:, 1].tolist()
        for request, token, choice, logprob in zip(requests, tokens, choices, logprobs, strict=False):
            if request.ended:
                continue
            if math.isnan(logprob):
                self._notify(request, DeviceError("The model's logits are not finite. Compile it with a wider dtype."))
            else:
                self._notify(request, request.accept(token, choice, logprob))

    def _notify(self, request: Request, output: Completion | Exception) -> None:
        if isinstance(output, Exception) or output.finish_reason:
            self._finish(request)
        try:
            request.listener(output)
        except Exception:
            log.debug("A request's listener failed", exc_info=True)
            self._finish(request)

    def _finish(self, request: Request) -> None:
        if not request.ended:
            request.ended = True
            self._scheduler.remove(request)

    def _abort_all(self, error: Exception) -> None:
        """Fail every request. What the failed step left in the cache is unknown, so nothing there is used again."""
        self._stepper.settle()
        old, self._scheduler = self._scheduler, self._new_scheduler()
        self._scheduler.preemptions = old.preemptions
        for request in cast(list[Request], [*old.running, *old.waiting]):
            request.ended = True
            with suppress(Exception):
                request.listener(error)


def _is_exiting() -> bool:
    """Whether the interpreter waits only for engines, and so nobody is left to listen."""
    main = threading.main_thread()
    others = (each for each in threading.enumerate() if each is not main and not each.daemon)
    return not main.is_alive() and all(each.name == _THREAD for each in others)
