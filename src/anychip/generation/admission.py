"""Admission control: a sequence starts only if the KV cache is likely to hold it and the others to their ends.

A preempted sequence is computed again. While few run, a larger batch gains more than that loses, so all are admitted.
"""

from collections.abc import Iterable

import numpy as np

from anychip.generation.sequence import Sequence

FEW = 64
_MEMORY = 256  # answers, of whose lengths the mean is taken


class AnswerLengths:
    """The mean length of recent answers, which stands in for one that is not known."""

    def __init__(self) -> None:
        self._mean, self._count = 0.0, 0

    def add(self, length: int) -> None:
        self._count = min(self._count + 1, _MEMORY)
        self._mean += (length - self._mean) / self._count

    def remaining(self, sequence: Sequence) -> int:
        """The tokens that it is likely to generate yet."""
        so_far = sequence.length - sequence.prompt
        end = sequence.expected_length or sequence.length + max(round(self._mean) - so_far, so_far // 2)
        return min(end, sequence.limit) - sequence.length


class Forecast:
    """The growth of the running sequences, if each gains a token a step and frees its pages when it ends."""

    def __init__(self, running: Iterable[Sequence], lengths: AnswerLengths):
        self._lengths = lengths
        self._sequences = [(lengths.remaining(each), each.length) for each in running]
        self._growth = sum(remaining for remaining, _ in self._sequences)

    def admit(self, sequence: Sequence, free: int) -> bool:
        """Count one more, unless the peak would then take more than the tokens that are `free` beside its prompt."""
        sequences = [*self._sequences, (remaining := self._lengths.remaining(sequence), sequence.length)]
        if self._growth + remaining > free:
            steps, lengths = np.array(sorted(sequences)).T
            if (steps * np.arange(len(steps), 0, -1) - (lengths.cumsum() - lengths)).max() > free:
                return False
        self._sequences, self._growth = sequences, self._growth + remaining
        return True
