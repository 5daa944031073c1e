"""Tasks that work through a series of steps together, where each step needs the whole of the one before.

Nothing says that two tasks run at the same time, so no task ever waits for work that has not begun. A step's pieces are
claimed one by one. A task claims its own share first, whose data is in its cache, and then any that is still left.

A task that waits far longer than a piece takes leaves the team, since the thread that has that piece has lost its core.
The task that finishes a step last never waits, so one always stays.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from anychip.kernels.dsl.buffers import BYTES, CACHE_LINE, Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Value, where

_APART = 2 * CACHE_LINE // BYTES["index"]  # counters, since some processors fetch lines in pairs
# Looks at a step's progress, before a task turns to the others' pieces, and before it leaves.
_BRIEF, _LONG = 64, 1 << 15
_PRODUCTS_PER_LOOK = 32  # several times fewer than any processor makes in that time


def counters(pieces: int) -> int:
    """The elements that one team needs. They must be zero at its start."""
    return (2 + pieces) * _APART


@dataclass(frozen=True)
class Team:
    """Up to `pieces` tasks. Its `counters` are the members, the pieces that are done, and each piece's last claim."""

    f: Function
    counters: Buffer
    pieces: int
    products: Value  # in a piece

    def share(self, steps: Index) -> Iterator[tuple[Value, Value]]:
        """A loop over the steps and the pieces that fall to this task."""
        f, pieces = self.f, self.pieces
        rank, turns = self.counters.atomic("addi", 0, 1), [f.value(2)]
        for step in f.range(self._done(0) // pieces, steps, carry=turns):
            members = self.counters.atomic("addi", 0, 0)
            first, end = (n * pieces // members for n in (rank, rank + 1))
            tries = [end - first]
            for turn in f.range(0, turns[0], carry=tries):
                yield from self._claim(step, first, tries[0])
                self._wait(step, where(turn.equals(0), _BRIEF, _LONG + self.products // _PRODUCTS_PER_LOOK))
                tries[0] = where(self._is_unfinished(step), f.value(pieces), 0)
            turns[0] = where(tries[0] > 0, 0, turns[0])

    def _claim(self, step: Value, first: Value, tries: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over those that are free, among so many pieces from the `first` on."""
        f, finished = self.f, [self.f.value(0)]
        for number in f.range(0, tries, carry=finished):
            piece = (first + back_and_forth(step, number, tries)) % self.pieces
            is_free = self.counters.atomic("maxs", (2 + piece) * _APART, step + 1) < step + 1
            with f.when(is_free):
                yield step, piece
            finished[0] += where(is_free, f.value(1), 0)
        with f.when(finished[0] > 0):
            self._done(finished[0])

    def _done(self, more: Index) -> Value:
        return self.counters.atomic("addi", _APART, more)

    def _is_unfinished(self, step: Value) -> Value:
        return self._done(0) < (step + 1) * self.pieces

    def _wait(self, step: Value, patience: Value) -> None:
        self.f.repeat_while(lambda looks: self._is_unfinished(step) & (looks < patience))


def back_and_forth(step: Value, number: Value, count: Index) -> Value:
    """`number`, counted from the end in every other step, which then starts on what the cache got last."""
    return where((step & 1).equals(0), number, count - 1 - number)
