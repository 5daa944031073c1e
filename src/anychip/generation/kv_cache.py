"""The manager of the paged KV cache, with prefix caching.

A full page is known by all that comes before its end, so other sequences with that prefix can share it. Each group of
layers has a pool of pages, and a sequence starts from the longest prefix that all of them still have.
"""

import sys
from collections.abc import Collection, Iterable

from anychip.core.paging import CacheGroup, Encoded, Pages, States
from anychip.generation.cache_groups import MANAGERS
from anychip.generation.sequence import Sequence


class KVCacheManager:
    """The manager of all groups. `counts` are their pages, which hold `size` tokens."""

    def __init__(self, groups: Collection[CacheGroup], counts: Iterable[int], size: int):
        self.size, self._groups = size, groups
        self.managers = [MANAGERS[group.kind](group, count, size) for group, count in zip(groups, counts, strict=True)]

    def emptied(self) -> "KVCacheManager":
        return KVCacheManager(self._groups, [manager.pool.count for manager in self.managers], self.size)

    @property
    def count(self) -> int:
        return sum(manager.pool.count for manager in self.managers)

    @property
    def free(self) -> int:
        return sum(manager.pool.free for manager in self.managers)

    def begin_step(self) -> None:
        for manager in self.managers:
            manager.begin_step()

    def start(self, sequence: Sequence) -> None:
        """Hold the longest prefix that is in the cache, and leaves the tokens whose logits are needed."""
        needed = sequence.unscored.start if sequence.unscored else sequence.length - 1
        most = min(needed, len(sequence.tokens), sequence.num_certain_tokens - 1) // self.size
        shared = hit = self.managers[0].longest_hit(sequence, most)
        while self.managers[1:] and hit != (shorter := min(x.longest_hit(sequence, hit) for x in self.managers)):
            hit = shorter
        sequence.held = [manager.start(sequence, hit, shared) for manager in self.managers]
        sequence.num_computed_tokens = hit * self.size

    def reach(self, sequence: Sequence, end: int) -> int:
        """How far towards `end` there are pages for its next chunk."""
        for number, manager in enumerate(self.managers):
            end = manager.reach(sequence, sequence.held[number], end)
        return end

    def extend(self, sequence: Sequence, end: int) -> list[Pages | States | Encoded]:
        """Take the pages for a chunk that is within reach, and count it as computed."""
        held, first = sequence.held, sequence.num_computed_tokens
        parts = [manager.extend(sequence, held[number], end) for number, manager in enumerate(self.managers)]
        sequence.num_computed_tokens = end
        if end > first + 1 or end % self.size < 2:  # a page's last token may be known a step after it is computed
            self._publish(sequence)
        return parts

    def rewind(self, sequence: Sequence, end: int) -> None:
        """Keep what was computed for the tokens before `end`, which include the certain ones, and drop the rest."""
        sequence.num_computed_tokens = end = min(sequence.num_computed_tokens, end)
        for manager, held in zip(self.managers, sequence.held, strict=False):
            manager.rewind(sequence, held, end)
        sequence.num_certain_tokens = sys.maxsize

    def _publish(self, sequence: Sequence) -> None:
        for manager, held in zip(self.managers, sequence.held, strict=False):
            manager.publish(sequence, held)

    def release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        for manager, held in zip(self.managers, sequence.held, strict=False):
            manager.pool.release(held.pages)
        sequence.held, sequence.num_computed_tokens = [], 0
