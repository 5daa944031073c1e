"""One run of tokens as a kernel reads it. `ops.base.runs` describes the list."""

from collections.abc import Callable, Iterator

from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Value, at_most, where


class Run:
    """Run `number` of a site that has the sizes `runs` and `tokens`. `read` gives an element of the list."""

    def __init__(self, f: Function, read: Callable[[Index], Value], number: Value) -> None:
        self._f, self._read, self._number = f, read, number
        self.first, self.count, self.slot = (read(3 * number + column) for column in range(3))
        self.end = self.first + self.count

    def spare_tokens(self) -> Iterator[Value]:
        """A loop over its share of the tokens that are in no run: those up to the next run, and before the first."""
        f, number = self._f, self._number
        following = at_most(number + 1, f.size("runs") - 1)
        is_followed = (following > number) & (self._read(3 * following + 1) > 0)
        stop = where(is_followed, self._read(3 * following), f.size("tokens"))
        before = where(number > 0, 0, self.first)
        after = where((number > 0) & self.count.equals(0), 0, stop - self.end)
        for turn in f.range(0, before + after):
            yield where(turn < before, turn, self.end + turn - before)
