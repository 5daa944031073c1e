"""Run a short call on the caller's own thread, where waking the CPU's workers would take longer than they save.

How long a call takes is found by timing it. Each task's arithmetic is the same on any thread, so the results are too.
"""

import functools
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from anychip.core.target import STACK_BYTES
from anychip.runtime.iree.api import HalBufferView
from anychip.runtime.iree.session import Session
from anychip.support.threads import stack_bytes

_SHORT = 500e-6  # seconds, on the workers
_TRIALS = 3  # calls each way, of which the quickest counts
_REMEMBERED = 1024  # sets of shapes


class _Caller(threading.local):
    def __init__(self) -> None:
        self.has_room = stack_bytes() >= 2 * STACK_BYTES


class InlinePolicy:
    """The choice, by timing, between the caller's thread and the workers."""

    def __init__(self, pooled: Session, alone: Callable[[], Session]):
        self._pooled, self._alone = pooled, functools.cache(alone)
        self._caller = _Caller()
        self._chosen: dict[object, Session] = {}
        self._times: dict[object, list[float]] = {}

    def call(self, shapes: object, *arguments: Any) -> tuple[list[HalBufferView], Any]:
        """As `Session.call`. `shapes` is equal for calls that do the same work."""
        if not self._caller.has_room:
            return self._pooled.call(*arguments)
        if session := self._chosen.get(shapes):
            return session.call(*arguments)
        if len(self._times) >= _REMEMBERED:
            self._times, self._chosen = {}, {}
        times = self._times.setdefault(shapes, [])
        session = self._pooled if len(times) < _TRIALS else self._alone()
        start = perf_counter()
        answer = session.call(*arguments)
        times.append(perf_counter() - start)
        if len(times) == _TRIALS and min(times) > _SHORT:
            self._chosen[shapes] = self._pooled
        elif len(times) == 2 * _TRIALS:
            self._chosen[shapes] = session if min(times[_TRIALS:]) < min(times[:_TRIALS]) else self._pooled
        return answer
