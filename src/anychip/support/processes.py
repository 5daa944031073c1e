"""Child processes that do not outlive the work that started them."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Command = Sequence[str | Path]

# Asks Linux for SIGKILL at the parent's end, and becomes the command. `preexec_fn` is not safe beside threads.
_TIE = """import ctypes, os, sys
ctypes.CDLL(None).prctl(1, 9)
if os.getppid() == int(sys.argv[1]): os.execv(sys.argv[2], sys.argv[2:])"""


class _Children:
    def __init__(self) -> None:
        self.running: set[subprocess.Popen[bytes]] = set()
        self.stopped = False


class _Thread(threading.local):
    children: _Children | None = None


_thread = _Thread()


def tied(command: Command) -> list[str]:
    """`command`, made to end with the thread that starts it, even if that one is killed."""
    tie = [sys.executable, "-IS", "-c", _TIE, str(os.getpid())] if sys.platform == "linux" else []
    return [*tie, *map(str, command)]


def python(code: str, *arguments: str | Path) -> list[str]:
    """A `tied` command for a worker that imports what this process does, whatever the current folder holds."""
    paths = [os.path.abspath(path) for path in sys.path]
    return tied([sys.executable, "-P", "-c", f"import sys; sys.path[:] = {paths!a}\n{code}", *arguments])


def start(command: Command, **options: Any) -> "subprocess.Popen[bytes]":
    """The child gets a copy of the environment. `exec` fails on the live one if another thread is changing it."""
    environment = {name: value for name in os.environ if (value := os.environ.get(name)) is not None}
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **options)


def run(
    command: Command, stdin: bytes = b"", folder: Path | None = None, seconds: float | None = None
) -> subprocess.CompletedProcess[bytes]:
    children, pipe = _thread.children or _Children(), subprocess.PIPE
    with start(tied(command), stdout=pipe, stderr=pipe, cwd=folder) as process:
        children.running.add(process)
        try:
            printed = (b"", b"") if children.stopped else process.communicate(stdin, seconds)
        finally:
            children.running.discard(process)
            process.kill()
    if children.stopped:
        raise CancelledError
    return subprocess.CompletedProcess(command, process.returncode, *printed)


@contextmanager
def pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """A thread pool for jobs that start processes.

    Leaving the block, by Ctrl-C for one, ends whatever its jobs still `run`.
    """
    children = _Children()
    executor = ThreadPoolExecutor(workers, initializer=setattr, initargs=(_thread, "children", children))
    try:
        yield executor
    finally:
        children.stopped = True
        for process in list(children.running):
            process.kill()
        executor.shutdown(cancel_futures=True)
