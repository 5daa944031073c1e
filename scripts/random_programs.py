"""Compile random programs with the compile's check off, and compare them with eager PyTorch.

    python scripts/random_programs.py --count 3000 --processes 2
    python scripts/random_programs.py --count 300 --seed 3000 --device vulkan
    python scripts/random_programs.py --count 1 --seed 417         # program 417 alone

A program is right, refused (by the compile, for a size, or for a device's limit), or wrong (other values, a crash or a
hang). Each one that is not right is printed with its source. The exit status is 1 if any is wrong.
"""

import argparse
import gc
import multiprocessing
import os
import signal
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from queue import SimpleQueue

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cases.programs import LINES, Program, generate
from helpers.program_judge import Verdict, batches, judge, settle

_PATIENCE = 240  # seconds for a batch
_ROUND = 600  # programs that are in memory at once


def _prepare() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()  # what the imports made is not searched again
    gc.set_threshold(50_000)


def _judge_in_time(numbers: tuple[int, ...], lines: int, device: str) -> list[Verdict]:
    signal.alarm(_PATIENCE)  # which ends the process
    verdicts = judge([generate(number, lines) for number in numbers], device)
    signal.alarm(0)
    return verdicts


class Workers:
    """Each is a process of its own, so that a crash is a verdict."""

    def __init__(self, count: int, lines: int, device: str):
        self._idle, self._options = SimpleQueue[ProcessPoolExecutor](), (lines, device)
        for _ in range(count):
            self._idle.put(self._new())

    @staticmethod
    def _new() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)

    def judge(self, programs: list[Program]) -> list[Verdict]:
        worker, numbers = self._idle.get(), tuple(program.number for program in programs)
        try:
            return worker.submit(_judge_in_time, numbers, *self._options).result()
        except BrokenProcessPool:
            worker = self._new()
            return [Verdict(numbers, "wrong", "it crashes or hangs")]
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().shutdown()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="the first program's number; the others count up from it")
    parser.add_argument("--lines", type=int, default=LINES, help="the most in a program; it has at least half as many")
    parser.add_argument("--device", choices=("cpu", "vulkan"), default="cpu")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    if min(options.count, options.lines, options.processes) < 1 or options.seed < 0:
        parser.error("--count, --lines and --processes must be at least 1, and --seed at least 0")
    os.environ.setdefault("GALLIVM_PERF", "nopt")  # lavapipe would spend longer optimising a shader than running it
    _prepare()

    numbers, counts = range(options.seed, options.seed + options.count), Counter[str]()
    workers = Workers(options.processes, options.lines, options.device)
    with ThreadPoolExecutor(options.processes) as threads:
        for start in range(0, options.count, _ROUND):
            programs = {number: generate(number, options.lines) for number in numbers[start : start + _ROUND]}
            for verdicts in threads.map(lambda batch: settle(batch, workers.judge), batches(programs.values())):
                for verdict in verdicts:
                    counts[verdict.outcome] += len(verdict.numbers)
                    if verdict.outcome != "right":
                        print(f"{verdict.outcome}: {verdict.reason}", *map(programs.get, verdict.numbers), "", sep="\n")
                print(f"{counts.total()} of {options.count}", end="\r", file=sys.stderr, flush=True)
                sys.stdout.flush()
    workers.close()
    print(f"{options.device}: {counts['right']} right, {counts['refused']} refused, {counts['wrong']} wrong")
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
