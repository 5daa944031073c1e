"""A process that runs one checkout of anychip. It times its own calls, so the pipe to it is in no figure."""

import multiprocessing
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.harness import Contender, turn

_held: Callable[..., Any]  # in the worker


class WorkerError(Exception):
    """A worker raised an exception, or died."""


class Worker:
    def __init__(self, environment: Mapping[str, str]):
        self._pipe, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-P", "-c", f"import benchmarks.worker; benchmarks.worker.serve({theirs.fileno()})"]
        with theirs:
            self._process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)` there. All three must pickle, the result included."""
        try:
            self._pipe.send((function, args))
            result, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"A worker died with status {self._process.wait()}.") from None
        if failure:
            raise WorkerError(failure)
        return result

    def hold(self, factory: Callable[..., Callable[..., Any]], *args: Any) -> None:
        """Makes the function that `call` and `timed` use."""
        self.run(_hold, factory, args)

    def call(self, *args: Any, then: Callable[[Any], Any] | None = None) -> Any:
        """`then` turns the result into what is sent back."""
        return self.run(_call, args, then)

    def timed(self, *args: Any) -> Contender:
        return partial(self.run, _turn, args)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def _hold(factory: Callable[..., Callable[..., Any]], args: tuple[Any, ...]) -> None:
    global _held
    _held = factory(*args)


def _call(args: tuple[Any, ...], then: Callable[[Any], Any] | None) -> Any:
    return then(_held(*args)) if then else _held(*args)


def _turn(args: tuple[Any, ...], seconds: float) -> list[float]:
    return turn(partial(_held, *args), seconds)


def serve(descriptor: int) -> None:
    pipe = Connection(descriptor)
    while True:
        try:
            function, args = pipe.recv()
            pipe.send((function(*args), None))
        except EOFError:
            return
        except Exception:
            pipe.send((None, traceback.format_exc()))
