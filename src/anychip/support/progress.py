"""Progress goes to the `anychip` logger at INFO level; the command line prints it on stderr."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, cast

T = TypeVar("T")

log = logging.getLogger("anychip")


@contextmanager
def announce(what: str) -> Iterator[None]:
    """Announce a long step before it starts."""
    log.info("%s ...", what)
    start = time.monotonic()
    yield
    log.debug("%s: %.1f s", what, time.monotonic() - start)


def bar(items: Sequence[T], what: str) -> Iterator[T]:
    """Iterate with progress. On a terminal, a progress bar. Elsewhere, a line for each tenth."""
    if not items or not log.isEnabledFor(logging.INFO):
        yield from items
    elif sys.stderr.isatty():
        from tqdm import tqdm

        yield from tqdm(items, what)
    else:
        for done, item in enumerate(items):
            if done % -(-len(items) // 10) == 0:
                log.info("%s: %d of %d ...", what, done + 1, len(items))
            yield item


def tracked(items: Iterable[T], total: int, shown: bool) -> Iterable[T]:
    """Iterate with a progress bar on stderr, if it is `shown`. The bar appears once the work has taken a second."""
    if not shown:
        return items
    from tqdm import tqdm

    return cast(Iterable[T], tqdm(items, total=total, unit=" inputs", delay=1))


def printable(line: str) -> str:
    """Escape a line with names from a model or a file, which must not control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
