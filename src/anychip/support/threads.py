"""Share work that releases the GIL among threads that end with it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """The caller's thread is one of them. Unlike an executor, it still works once the main thread has ended."""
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
