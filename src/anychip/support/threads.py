"""The host's threads: how many can run, how large a stack they have, and work shared among them."""

import ctypes
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from anychip.support.memory import read_report

T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """A parallel `map`.

    The caller's thread is one of them. Unlike an executor, it still works once the main thread has ended.
    """
    if threads < 2:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    pending, failures = iter(range(len(items))), []

    def work() -> None:
        try:
            for position in pending:
                results[position] = function(items[position])
        except Exception as error:
            failures.append(error)

    helpers = [threading.Thread(target=work) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return results


def threads_for(tasks: int) -> int:
    return min(tasks, usable_cores()) if tasks > 1 else 1


def usable_cores() -> int:
    """The cores that this process may run on, capped by its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = read_report("/sys/fs/cgroup/cpu.max").split()
    quota = quota or [read_report(f"/sys/fs/cgroup/cpu/cpu.cfs_{part}_us").strip() for part in ("quota", "period")]
    if all(part.isdigit() for part in quota):
        cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def stack_bytes() -> int:
    """The stack that one frame of the calling thread may take, or 0 where we cannot tell."""
    if sys.platform == "win32":
        return 0
    system = ctypes.CDLL(None)
    system.pthread_self.restype = ctypes.c_void_p
    if sys.platform == "darwin":
        system.pthread_get_stacksize_np.restype = ctypes.c_size_t
        return int(system.pthread_get_stacksize_np(ctypes.c_void_p(system.pthread_self())))
    if not hasattr(system, "pthread_getattr_np"):
        return 0
    attributes, size = ctypes.create_string_buffer(256), ctypes.c_size_t()
    if not system.pthread_getattr_np(ctypes.c_void_p(system.pthread_self()), attributes):
        system.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        system.pthread_attr_destroy(attributes)
    return size.value
