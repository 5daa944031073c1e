"""The one way that time is measured: warm, in turns within one run, with the device synchronised, by medians."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Contender = Callable[[float], list[float]]  # takes a turn of about so many seconds, and gives each call's seconds
Rounds = list[list[float]]


class Pace(NamedTuple):
    rounds: int
    seconds: float  # of one turn, which has at least one call
    pause: float = 0.0  # before each turn
    warm_up: int = 1  # rounds that do not count


CPU = Pace(7, 0.15, pause=0.1)  # in the pause, the last contender's threads stop spinning
GPU = Pace(25, 0.02, warm_up=5)  # torch.compile records its CUDA graph in its first three calls


class WrongResultError(Exception):
    """A contender's result differs from the reference, so its time says nothing."""


def turn(call: Callable[[], Any], seconds: float) -> list[float]:
    """The first call warms the caches, and counts only if it is too long for that to matter."""
    torch, times, total = sys.modules.get("torch"), [], 0.0
    synchronize = torch.cuda.synchronize if torch and torch.cuda.is_initialized() else None
    while not times or total < seconds:
        start = time.perf_counter()
        call()
        if synchronize:
            synchronize()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return times[1:] or times


def timed(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Contender:
    """A contender in this process."""
    return partial(turn, partial(call, *args, **kwargs))


def race(contenders: Mapping[str, Contender], pace: Pace) -> dict[str, Rounds]:
    """Every other round is in reverse, so that no contender always follows the same one."""
    times: dict[str, Rounds] = {name: [] for name in contenders}
    for number in range(pace.warm_up + pace.rounds):
        for name in reversed(contenders) if number % 2 else contenders:
            time.sleep(pace.pause)
            times[name].append(contenders[name](pace.seconds))
    return {name: rounds[pace.warm_up :] for name, rounds in times.items()}


def medians(times: Mapping[str, Rounds]) -> dict[str, float]:
    """In milliseconds."""
    return {name: 1e3 * statistics.median(x for turn in rounds for x in turn) for name, rounds in times.items()}


def quartiles(ours: Rounds, theirs: Rounds) -> list[float]:
    """Of our time over theirs in the same round, which a slow minute of the machine changes least."""
    ratios = [statistics.median(x) / statistics.median(y) for x, y in zip(ours, theirs, strict=True)]
    return np.quantile(ratios, [0.25, 0.5, 0.75]).tolist()


def checked_error(name: str, found: np.ndarray, expected: np.ndarray, tolerance: float) -> float:
    """The relative error, which must be within `tolerance`."""
    if found.shape != expected.shape:
        raise WrongResultError(f"{name} gives the shape {found.shape}, where PyTorch gives {expected.shape}.")
    wide = expected.astype(np.float64)
    if not (error := float(np.linalg.norm(found.astype(np.float64) - wide) / np.linalg.norm(wide))) <= tolerance:
        raise WrongResultError(f"{name} has a relative error of {error:.2g}, where {tolerance:g} is allowed.")
    return error
