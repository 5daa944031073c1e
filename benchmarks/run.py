"""What a benchmark is, and what it is given while it runs."""

import argparse
import fcntl
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.checkout import Checkout, File
from benchmarks.harness import Contender, Pace
from benchmarks.worker import Worker

OURS, BASELINE = "anychip", "baseline"
Rows = dict[str, dict[str, Any]]  # by a row's label, its figures by name


@dataclass(frozen=True)
class Benchmark:
    """It has one file of results, and one table in the manual."""

    cases: Collection[str]
    measure: Callable[[str, "Run"], Rows]
    heading: str  # of the column of labels
    columns: Mapping[str, str]  # by heading, a format string over a row's figures
    files: Callable[[str, argparse.Namespace], Mapping[str, File]] = lambda case, options: {}
    device: str = "cpu"  # unless --device names another
    packages: tuple[str, ...] = ()  # whose versions matter, beside anychip's and IREE's
    mean: bool = False  # whether a last row has the geometric means
    worst_first: str = ""  # the figure that orders the rows


class Run(ExitStack):
    """One case. Its workers end with it."""

    def __init__(self, options: argparse.Namespace, checkouts: Mapping[str, Checkout], files: Mapping[str, File]):
        super().__init__()
        self.options, self.checkouts = options, checkouts
        self.medians: dict[str, dict[str, float]] = {}  # by race, each contender's milliseconds
        self.against_baseline: dict[str, list[float]] = {}  # by race, the quartiles of our time over the baseline's
        self.paths: dict[str, dict[str, Path]] = {}  # by file and checkout
        options.files.mkdir(parents=True, exist_ok=True)
        self._lock = self.enter_context((options.files / "lock").open("w"))
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        for name, file in files.items():
            builders = checkouts if file.baseline else [OURS]
            self.paths[name] = _side_by_side(lambda who, n=name, f=file: checkouts[who].built(n, f), builders)

    def start(self, file: str | Mapping[str, Path], factory: Callable[..., Any], *args: Any) -> dict[str, Worker]:
        """For each checkout that has the file, a worker that holds `factory(its path, *args)`."""
        paths = self.paths[file] if isinstance(file, str) else file
        workers = {who: self.worker(who) for who in paths}
        _side_by_side(lambda who: workers[who].hold(factory, paths[who], *args), workers)
        return workers

    def worker(self, who: str) -> Worker:
        self.callback((worker := Worker(self.checkouts[who].environment)).close)
        return worker

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Cases may be prepared side by side. This waits until the others are ready or done, and holds them off."""
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        yield

    def race(self, label: str, contenders: Mapping[str, Contender], pace: Pace) -> dict[str, float]:
        """Each contender's median, in milliseconds. "baseline int8" is the baseline of "anychip int8"."""
        times = harness.race(contenders, pace._replace(rounds=self.options.rounds or pace.rounds))
        for name in (name for name in times if name.startswith(BASELINE)):
            kind = name.removeprefix(BASELINE)
            self.against_baseline[label + kind] = harness.quartiles(times[OURS + kind], times[name])
        self.medians[label] = found = harness.medians(times)
        print(f"{label}: {', '.join(f'{name} {ms:.4g} ms' for name, ms in found.items())}", flush=True)
        return found

    def ours(self, label: str, figures: Mapping[str, float]) -> float:
        """Ours among each checkout's figures, which are no times and are better when smaller."""
        if BASELINE in figures:
            self.against_baseline[label] = [figures[OURS] / figures[BASELINE]] * 3
        return figures[OURS]


def _side_by_side(function: Callable[[str], Any], names: Collection[str]) -> dict[str, Any]:
    with ThreadPoolExecutor(len(names)) as pool:
        return dict(zip(names, pool.map(function, names), strict=True))
