"""The pages of one group of the cache. A page is what vLLM calls a block."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Reversible


class BlockPool:
    """An allocator of the pages from 1 to `count`. It counts references.

    A page may have a key, by which it is found again. It keeps that while it is free, until it is the least recently
    used.
    """

    def __init__(self, count: int):
        self.count = count
        self._ref_counts: dict[int, int] = {}
        self._free = OrderedDict.fromkeys(range(1, count + 1))  # those that are least worth keeping first
        self._pages: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, key: Hashable) -> int | None:
        return self._pages.get(key)

    def take(self, count: int) -> list[int]:
        """So many of the free pages."""
        pages = [self._free.popitem(last=False)[0] for _ in range(count)]
        for page in pages:
            self._unname(page)
            self._ref_counts[page] = 1
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        """Add a reference to pages that were found."""
        for page in pages:
            self._free.pop(page, None)
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def name(self, page: int, key: Hashable) -> None:
        if key not in self._pages:
            self._unname(page)
            self._pages[key], self._keys[page] = page, key

    def release(self, pages: Reversible[int]) -> None:
        for page in reversed(pages):  # the start of a prefix outlasts its end
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._keys)

    def evict_first(self, key: Hashable) -> None:
        if (page := self._pages.get(key, 0)) in self._free:
            self._free.move_to_end(page, last=False)

    def _unname(self, page: int) -> None:
        if page in self._keys:
            del self._pages[self._keys.pop(page)]
