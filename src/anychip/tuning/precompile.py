"""Compile the candidates on the idle cores, ahead of the race, which then finds them in Triton's cache."""

import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from anychip import kernels
from anychip.core.target import Target
from anychip.kernels.sites import Site
from anychip.support import processes
from anychip.support.threads import usable_cores

_COMMAND = "from anychip.tuning.precompile import serve; serve()"
_MAX_WORKERS = 32  # processes


@contextmanager
def compiling(sites: Sequence[Site], target: Target) -> Iterator[None]:
    """Compile candidates in the background, but only for a GPU: on a CPU the race needs every core to itself."""
    count = min(usable_cores() - 1, _MAX_WORKERS) if target.triton else 0
    work = [(site, name) for site in sites for name in kernels.candidates(site, target)] if count else []
    inputs: list[Any] = []
    with ExitStack() as stack:
        for _ in range(min(count, len(work))):
            quiet = subprocess.DEVNULL  # the race reports what fails
            process = stack.enter_context(processes.start(processes.python(_COMMAND), stdout=quiet, stderr=quiet))
            stack.callback(process.kill)
            inputs.append(process.stdin)
        for number, pipe in enumerate(inputs):
            pipe.write(pickle.dumps((target, work[number::count])))
            pipe.close()
        yield


def serve() -> None:
    target, work = pickle.load(sys.stdin.buffer)
    for site, name in work:
        try:
            kernels.candidates(site, target)[name]()
        except Exception:
            continue
