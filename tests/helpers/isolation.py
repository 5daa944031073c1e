"""Run a function in a forked process, so that a crash or a hang is one result and the imports are paid once.

Neither CUDA nor OpenMP's threads survive a fork, so the parent must start neither: it calls `prepare` first.
"""

import multiprocessing
import os
import traceback
import warnings

import torch


class Crash(Exception):
    """The process died, or did not answer in time."""


class Failure(Exception):
    """The function raised an exception. This has its traceback."""


def prepare():
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or else `torch.cuda.is_available` starts CUDA
    torch.set_num_threads(1)


def _answer(pipe, function):
    try:
        pipe.send((function(), None))
    except BaseException:  # pytest's outcomes are no `Exception`s
        pipe.send((None, traceback.format_exc()))


def forked(function, timeout):
    """What `function()` returns in a child process."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_answer, args=(writer, function))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # xdist has a thread for its pipe
        process.start()
    writer.close()
    try:
        if not reader.poll(timeout):
            raise Crash(f"it gave no answer in {timeout:g} seconds")
        result, failure = reader.recv()
        process.join(5)  # for it to write out what it has printed
    except EOFError:
        process.join()
        raise Crash(f"it crashed with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
    if failure:
        raise Failure(failure)
    return result
