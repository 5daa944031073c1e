"""Tasks that work through a series of steps together, where each step needs the whole of the one before.

Nothing says that two tasks run at the same time, so no task ever waits for work that has not begun. A step's pieces are
claimed one by one. A task claims its own share first, whose data is in its cache, and then any that is still left.
"""

from collections.abc import Iterator

from anychip.kernels.dsl.buffers import BYTES, CACHE_LINE, Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Value, where

_APART = 2 * CACHE_LINE // BYTES["index"]  # counters, since some processors fetch lines in pairs
_PATIENCE = 64  # looks at a step's progress, before a task turns to the others' pieces


def counters(pieces: int) -> int:
    """The elements that one team needs. They must be zero at its start."""
    return (2 + pieces) * _APART


def shared_steps(f: Function, team: Buffer, steps: Index, pieces: int) -> Iterator[tuple[Value, Value]]:
    """A loop over the steps and the pieces that fall to this task. A team has up to `pieces` tasks."""
    members, done, claims = (team + n * _APART for n in range(3))
    rank = members.atomic("addi", 0, 1)
    for step in f.range(done.atomic("addi", 0, 0) // pieces, steps):
        count, goal = members.atomic("addi", 0, 0), (step + 1) * pieces
        first = rank * pieces // count
        own = (rank + 1) * pieces // count - first

        def unfinished(goal: Value = goal) -> Value:
            return done.atomic("addi", 0, 0) < goal

        for turn in f.range(0, 2):
            is_own, finished = turn.equals(0), [f.value(0)]
            tries = f.either(is_own, lambda own=own: own, lambda: where(unfinished(), f.value(pieces), 0))  # type: ignore[misc]
            for number in f.range(0, tries, carry=finished):
                piece = (first + back_and_forth(step, number, tries)) % pieces
                is_free = claims.atomic("maxs", piece * _APART, step + 1) < step + 1
                with f.when(is_free):
                    yield step, piece
                finished[0] += where(is_free, f.value(1), 0)
            with f.when(finished[0] > 0):
                done.atomic("addi", 0, finished[0])
            f.repeat_while(lambda looks, is_own=is_own: unfinished() & (~is_own | (looks < _PATIENCE)))  # type: ignore[misc]


def back_and_forth(step: Value, number: Value, count: Index) -> Value:
    """`number`, counted from the end in every other step, which then starts on what the cache got last."""
    return where((step & 1).equals(0), number, count - 1 - number)
