"""The manager of the paged KV cache, with prefix caching.

A full page is known by all that comes before its end, so other sequences with that prefix can share it. Each group of
layers has a pool of pages, and a sequence starts from the longest prefix that all of them still have.
"""

from collections.abc import Iterable

from anychip.core.paging import CacheGroup, Encoded, Pages, States
from anychip.generation.cache_groups import MANAGERS
from anychip.generation.sequence import Sequence


class KVCacheManager:
    """The manager of all groups. `counts` are their pages, which hold `size` tokens."""

    def __init__(self, groups: Iterable[CacheGroup], counts: Iterable[int], size: int):
        self.size = size
        self.managers = [MANAGERS[group.kind](group, count, size) for group, count in zip(groups, counts, strict=True)]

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
        """Hold the longest prefix that is in the cache, and leaves at least one token to compute."""
        most = min(sequence.length - 1, len(sequence.tokens)) // self.size
        shared = hit = self.managers[0].longest_hit(sequence, most)
        while self.managers[1:] and hit != (shorter := min(x.longest_hit(sequence, hit) for x in self.managers)):
            hit = shorter
        sequence.held = [manager.start(sequence, hit, shared) for manager in self.managers]
        sequence.num_computed_tokens = hit * self.size

    def reach(self, sequence: Sequence, end: int) -> int:
        """How far towards `end` there are pages for its next chunk."""
        for manager, held in zip(self.managers, sequence.held, strict=True):
            end = manager.reach(sequence, held, end)
        return end

    def extend(self, sequence: Sequence, end: int) -> list[Pages | States | Encoded]:
        """Take the pages for a chunk that is within reach, and count it as computed."""
        pairs = list(zip(self.managers, sequence.held, strict=True))
        parts = [manager.extend(sequence, held, end) for manager, held in pairs]
        sequence.num_computed_tokens = end
        for manager, held in pairs:
            manager.publish(sequence, held)
        return parts

    def release(self, sequence: Sequence) -> None:
        for manager, held in zip(self.managers, sequence.held, strict=False):
            manager.publish(sequence, held)
            manager.pool.release(held.pages)
        sequence.held, sequence.num_computed_tokens = [], 0
