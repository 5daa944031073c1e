"""Run a race in a process of its own, so that a configuration that crashes or hangs costs only itself."""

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
from anychip.tuning import race as racing
from anychip.tuning.race import Job, Result

_PATIENCE = 180  # seconds for one configuration, compiling included
_FIRST_PATIENCE = 600  # and for the imports, the operands and the usual configuration
_COMMAND = [sys.executable, "-c", "from anychip.tuning.isolation import serve; serve()"]


def race(job: Job) -> Result:
    failed: dict[str, str] = {}
    while True:
        running, answer = _attempt(job, failed)
        if isinstance(answer, Result):
            answer.dropped |= failed
            return answer
        if isinstance(answer, AnychipError):
            raise answer
        if running is None:
            raise DeviceError(f"Cannot tune on {job.device}: the usual configuration {answer}.")
        failed[running] = answer


def _attempt(job: Job, skipped: Collection[str]) -> tuple[str | None, Any]:
    """The configuration that started last, and the answer or what became of it."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout

        def listen(pipe: Any) -> None:
            with suppress(EOFError, ValueError, pickle.UnpicklingError):
                while True:
                    messages.put(pickle.load(pipe))
            messages.put(("end", "crashed"))

        threading.Thread(target=listen, args=(process.stdout,), daemon=True).start()
        running = None
        try:
            process.stdin.write(pickle.dumps((job, [*skipped])))
            process.stdin.close()
            while (message := messages.get(timeout=_PATIENCE if running else _FIRST_PATIENCE))[0] == "starting":
                running = message[1]
            return running, message[1]
        except queue.Empty:
            return running, "hung"
        finally:
            process.kill()


def serve() -> None:
    pipe = os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)  # a library that prints must not garble the messages
    job, skipped = pickle.load(sys.stdin.buffer)
    try:
        answer: object = racing.race(job, _binder(job), skipped, lambda name: pickle.dump(("starting", name), pipe))
    except AnychipError as error:
        answer = error
    except Exception as error:  # a GPU's context does not recover from a fault, so the process has to end
        answer = f"failed with {type(error).__name__}: {str(error).strip()[:100]}"
    pickle.dump(("end", answer), pipe)


def _binder(job: Job) -> racing.Binder:
    if job.device.backend == "cuda":
        from anychip.tuning.on_cuda import Card

        return Card(job.device.ordinal).bind
    from anychip.tuning.on_cpu import Processor

    return Processor(job.device, job.target, job.threads).bind
