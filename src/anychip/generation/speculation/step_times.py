"""The time of a step by its tokens, measured on the device when a model is loaded."""

import time
from dataclasses import dataclass

import numpy as np

from anychip.core import paging
from anychip.runtime.fixed_cache import FixedCache
from anychip.runtime.stepper import Stepper

_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_LINEAR = 1.7  # once twice the tokens take so many times as long, the time is in proportion to them
_CONTEXT, _PROBES = 1024, 8  # keys, and the tokens that are timed after those
_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 2, 5, 0.1  # for each count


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
    """Time steps of one made-up sequence. The stepper is left without a KV cache."""
    length = min(max_length, _CONTEXT + _PROBES)
    cache = FixedCache(stepper, 1, max(length, 3), [np.zeros((paging.PAGE, 1))])

    def seconds(count: int, first: int) -> float:
        chunk = cache.chunk(0, [n % stepper.vocabulary for n in range(count)], first, count)
        rows = [paging.SamplingRow(1.0, key=n) for n in range(count)]
        batch, times = paging.make_batch([chunk._replace(decodes=stepper.device.splits_keys)], rows), list[float]()
        while len(times) < _MIN_ROUNDS or (len(times) < _MAX_ROUNDS and sum(times[1:]) < _SECONDS):
            start = time.perf_counter()
            stepper.start(batch)()
            times.append(time.perf_counter() - start)
        return min(times)

    try:
        seconds(1, 1)  # the weights are read for the first time
        times = {1: seconds(1, 1)}
        for count in (count for count in _COUNTS[1:] if count <= max_tokens and count < length):
            times[count] = max(seconds(count, 1), times[count // 2])
            if count >= 2 * _PROBES and times[count] > _LINEAR * times[count // 2]:
                break
        count = min(_PROBES, max(times))
        first = max(length - count, 1)
        per_key = max(seconds(count, first) - times[count], 0) / (count * first)
    finally:
        stepper.allocate([])
    return StepTimes(np.interp(range(max(times) + 1), list(times), list(times.values())).tolist(), per_key)
