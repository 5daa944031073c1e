"""Progress goes to the `anychip` logger at INFO level; the command line prints it on stderr."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("anychip")


@contextmanager
def step(what: str) -> Iterator[None]:
    """Announce a long step before it starts."""
    log.info("%s ...", what)
    start = time.monotonic()
    yield
    log.debug("%s: %.1f s", what, time.monotonic() - start)
