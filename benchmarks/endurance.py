"""Whether memory stays flat over many calls and many loads, on Linux."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import anychip
from benchmarks import calls
from benchmarks.checkout import File
from benchmarks.harness import WrongResultError
from benchmarks.run import OURS, Benchmark, Rows, Run

CALLS, LOADS = 10_000, 200  # each is measured after a fifth of them, and at the end


def state() -> dict[str, float]:
    gc.collect()
    status = dict(re.findall(r"(\w+):\s*(\d+)", Path("/proc/self/status").read_text()))
    files = len(list(Path("/proc/self/fd").iterdir()))
    return {"mib": int(status["VmRSS"]) / 1024, "threads": int(status["Threads"]), "files": files}


def endure(path: Path, device: str) -> Rows:
    random, states = np.random.default_rng(0), []
    inputs = [random.integers(1000, size=(random.integers(1, 5), random.integers(1, 65))) for _ in range(CALLS)]

    def answer(ids: np.ndarray) -> int:
        return hash(b"".join(array.tobytes() for array in model(input_ids=ids).values()))

    with anychip.load(path, device) as model, ThreadPoolExecutor(16) as pool:
        alone = list(map(answer, inputs[: CALLS // 10]))
        for done in range(0, CALLS, len(alone)):
            together = list(pool.map(answer, inputs[done : done + len(alone)]))
            if not done and together != alone:
                raise WrongResultError("16 threads give other results than one.")
            states.append(state())
    rows = {f"{CALLS:,} calls of varying shapes, from 16 threads": {"early": states[1], "late": states[-1]}}
    for done in range(LOADS):
        with anychip.load(path, device) as model:
            if answer(inputs[done]) != alone[done]:
                raise WrongResultError("A later load gives other results than the first.")
        states += [state()] if (done + 1) % (LOADS // 5) == 0 else []
    return rows | {f"{LOADS} loads and closes": {"early": states[-5], "late": states[-1]}}


def measure(case: str, run: Run) -> Rows:
    found = {who: run.worker(who).run(endure, path, run.options.device) for who, path in run.paths[case].items()}
    for label in found[OURS]:
        run.ours(f"memory after {label}", {who: rows[label]["late"]["mib"] for who, rows in found.items()})
    return found[OURS]


BENCHMARK = Benchmark(
    ["encoder"],
    measure,
    "Resident memory over",
    {"After a fifth of them": "{early[mib]:.0f} MiB", "At the end": "{late[mib]:.0f} MiB"},
    lambda case, options: {case: File(partial(calls.compiled, options.model or calls.MINILM, targets=options.targets))},
)
