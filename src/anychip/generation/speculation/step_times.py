"""The time of a step by its tokens, measured on the device when a model is loaded."""

import math
import time
from dataclasses import dataclass

import numpy as np

from anychip.core import paging
from anychip.runtime.fixed_cache import FixedCache
from anychip.runtime.stepper import Stepper

_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_LINEAR = 1.7  # once twice the tokens take so many times as long, the time is in proportion to them
_CONTEXT, _PROBES = 1024, 8  # keys, and the tokens that are timed after those
_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 2, 8, 1.0


@dataclass(frozen=True)
class StepTimes:
    """A model of a step's time, in seconds."""

    by_tokens: list[float]  # from none on, each with logits and no context
    per_key: float  # that a token attends to

    def __call__(self, tokens: int, keys: int = 0) -> float:
        last = len(self.by_tokens) - 1
        return (
            self.by_tokens[tokens] if tokens <= last else self.by_tokens[last] * tokens / last
        ) + keys * self.per_key


def measure(stepper: Stepper, max_tokens: int, max_length: int) -> StepTimes:
    """Time steps of one made-up sequence. The stepper is left without a KV cache.

    The sizes take turns, and each counts at its quickest, so a busy moment of the machine misleads little.
    """
    length = min(max_length, _CONTEXT + _PROBES)
    cache, least = FixedCache(stepper, 1, max(length, 3), [np.zeros((paging.PAGE, 1))]), dict[tuple[int, int], float]()

    def seconds(count: int, first: int = 1) -> float:
        chunk = cache.chunk(0, [n % stepper.vocabulary for n in range(count)], first, count)
        rows = [paging.SamplingRow(1.0, key=n) for n in range(count)]
        batch = paging.make_batch([chunk._replace(decodes=stepper.device.splits_keys)], rows)
        start = time.perf_counter()
        stepper.start(batch)()
        least[count, first] = min(time.perf_counter() - start, least.get((count, first), math.inf))
        return least[count, first]

    counts = [1, *(count for count in _COUNTS[1:] if count <= max_tokens and count < length)]
    probes, end = min(_PROBES, counts[-1]), time.monotonic() + _SECONDS
    context = max(length - probes, 1)
    try:
        for turn in range(_MAX_ROUNDS):
            for count in counts:
                if seconds(count) > _LINEAR * least.get((count // 2, 1), math.inf) and count > _PROBES:
                    break
            seconds(probes, context)
            if turn + 1 >= _MIN_ROUNDS and time.monotonic() > end:
                break
    finally:
        stepper.allocate([])
    counts = [count for count in counts if (count, 1) in least]
    times = np.minimum.accumulate([least[count, 1] for count in counts[::-1]])[::-1]  # fewer tokens take no longer
    per_key = max(least[probes, context] - least[probes, 1], 0) / (probes * context)
    return StepTimes(np.interp(range(counts[-1] + 1), counts, times).tolist(), per_key)
