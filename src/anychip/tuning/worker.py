"""Run the races in another process, so that a configuration that crashes or hangs costs only itself."""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from anychip.errors import AnychipError, DeviceError
from anychip.support import processes
from anychip.targets import backend
from anychip.tuning import race as racing
from anychip.tuning.race import Job, Result

_PATIENCE = 180  # seconds for one configuration, compiling included
_FIRST_PATIENCE = 600  # and for the imports, the operands and the usual configuration
_COMMAND = "from anychip.tuning.worker import serve; serve()"


class Racer:
    """One process runs race after race, until a configuration ends it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def race(self, job: Job) -> Result:
        failed: dict[str, str] = {}
        while True:
            running, answer = self._attempt(job, failed)
            if isinstance(answer, Result):
                answer.dropped |= failed
                return answer
            self.close()  # a GPU's context does not recover from a fault
            if isinstance(answer, AnychipError):
                raise answer
            if running is None:
                raise DeviceError(f"Cannot tune on {job.device}: the usual configuration {answer}.")
            failed[running] = answer

    def close(self) -> None:
        if self._process:
            with suppress(OSError), self._process as process:
                process.kill()
            self._process = None

    def _attempt(self, job: Job, skipped: Collection[str]) -> tuple[str | None, Any]:
        """The configuration that started last, and the answer or what became of it."""
        if self._process is None:
            self._process = processes.start(processes.python(_COMMAND), stdout=subprocess.PIPE)
            self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
            threading.Thread(target=_listen, args=(self._process.stdout, self._messages), daemon=True).start()
        assert self._process.stdin
        running = None
        try:
            self._process.stdin.write(pickle.dumps((job, [*skipped])))
            self._process.stdin.flush()
            while (message := self._messages.get(timeout=_PATIENCE if running else _FIRST_PATIENCE))[0] == "starting":
                running = message[1]
            return running, message[1]
        except (queue.Empty, BrokenPipeError) as error:
            return running, "hung" if isinstance(error, queue.Empty) else "crashed"


def _listen(pipe: Any, messages: "queue.SimpleQueue[Any]") -> None:
    with suppress(EOFError, ValueError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
    messages.put(("end", "crashed"))


def serve() -> None:
    pipe = os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)  # a library that prints must not garble the messages
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        job, skipped = pickle.load(sys.stdin.buffer)
        try:
            timer = backend(job.device.backend).kernel_timer(job.device, job.target, job.threads)
            answer: object = racing.race(job, timer, skipped, lambda name: pickle.dump(("starting", name), pipe))
        except AnychipError as error:
            answer = error
        except Exception as error:
            answer = f"failed with {type(error).__name__}: {str(error).strip()[:100]}"
        pickle.dump(("end", answer), pipe)
