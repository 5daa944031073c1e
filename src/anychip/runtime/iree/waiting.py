"""Keep the operating system's scheduler out of the path of a call.

IREE hands each CUDA call to a thread that launches it, then to one that waits for the GPU, and then back to the caller.
Waking a thread on an idle core takes up to 100 µs in a virtual machine, as long as many calls' whole work. So the
caller does not sleep, and IREE's sleeping threads run on its core, which is awake and has little else to do.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from anychip.runtime.iree.api import HalSemaphore

_SPIN_SECONDS = 0.005  # beside a call this long, the cost of sleeping no longer matters
_TASKS = Path("/proc/self/task")
_LINUX = sys.platform == "linux" and _TASKS.exists()
_current_core = ctypes.PyDLL(None).sched_getcpu if _LINUX else None


def politely(wait: Callable[..., None]) -> Callable[..., None]:
    """Wrap a function that sleeps until a CPU worker wakes it.

    In IREE 3.14 the woken thread spins until the worker has taken one more step. Linux may give it the worker's own
    core at once, and it then spins for a whole time slice. A batch thread takes no core from another as it wakes.
    """
    if not _LINUX:
        return wait
    priority = os.sched_param(0)

    def waiting(*arguments: object) -> None:
        try:
            if usual := os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, priority)
        except OSError:  # a sandbox
            usual = False
        try:
            wait(*arguments)
        finally:
            if usual:
                os.sched_setscheduler(0, os.SCHED_OTHER, priority)

    return waiting


class Waiter:
    """The placement of a driver's threads, and a spinning wait for them."""

    def __init__(self, vendor: str):
        """`vendor` starts the names of the threads that the vendor's own library makes."""
        self._vendor = vendor
        self._helpers: list[int] = []
        self._core = -1

    @contextmanager
    def adopting_new_threads(self) -> Iterator[None]:
        """Note the threads that the creation of a device starts. IREE gives no other way to find its threads."""
        before = _thread_names()
        yield
        others = {*before, *(thread.native_id for thread in threading.enumerate())}
        new = sorted(n for n, name in _thread_names().items() if n not in others and not name.startswith(self._vendor))
        self._helpers = new[:1] + new[2:]  # the second spins until the GPU is done, which would keep the caller waiting

    def gather(self) -> None:
        """Move the driver's threads to the caller's core, before a call."""
        if _current_core is not None and (core := _current_core()) != self._core:
            self._core = core
            for helper in self._helpers:
                with suppress(OSError):
                    os.sched_setaffinity(helper, {core})

    def give_way(self) -> None:
        """Yield the core after a call is queued, so that it is launched before the caller goes on."""
        if _LINUX:
            os.sched_yield()

    def spin(self, semaphore: HalSemaphore, value: int) -> None:
        """Spin until the semaphore has the value, or waiting for it asleep no longer matters."""
        deadline = time.perf_counter() + _SPIN_SECONDS
        while _LINUX and semaphore.query() < value and time.perf_counter() < deadline:
            os.sched_yield()


def _thread_names() -> dict[int, str]:
    names = {}
    for task in _TASKS.iterdir() if _LINUX else ():
        with suppress(OSError):  # it has just ended
            names[int(task.name)] = (task / "comm").read_text()
    return names
