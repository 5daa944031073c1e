"""The block manager of the paged KV cache, with prefix caching. A page is what vLLM calls a block.

A full page is known by the tokens up to its end, so other sequences with that prefix can share it.

A salt comes before the first token, so sequences with different salts share nothing.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from anychip.core.sizes import ceil_div

_Key = tuple[int | str, tuple[int, ...]]  # what stands for the prefix before a page, and the page's tokens


@dataclass
class BlockTable:
    """One sequence's pages."""

    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of them are known by their tokens
    prefix: int | str = ""  # the number that stands for the tokens in those, or the salt while there are none


class BlockManager:
    """The allocator of the KV cache's pages. It counts references, and evicts the least recently used prefix."""

    def __init__(self, count: int, size: int, shares: bool = True):
        """Pages are numbered from 1, and hold `size` tokens."""
        self.count, self.size, self._shares = count, size, shares
        self._ref_counts: dict[int, int] = {}
        self._free = OrderedDict.fromkeys(range(1, count + 1))  # those that are least worth keeping first
        self._known: dict[_Key, tuple[int, int]] = {}  # a page, and the number of the prefix that it ends
        self._keys: dict[int, _Key] = {}
        self._numbers = itertools.count(1)

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, tokens: Sequence[int], length: int, salt: str = "") -> BlockTable | None:
        """A block table for `length` tokens, if there are enough pages.

        Its `cached` pages are ready, and leave at least one token to compute.
        """
        block_table = BlockTable(prefix=salt)
        while (block_table.cached + 1) * self.size < length and (
            found := self._known.get(self._key(block_table, tokens))
        ):
            block_table.pages.append(found[0])
            block_table.cached, block_table.prefix = block_table.cached + 1, found[1]
        if self._missing(block_table, length) + sum(page in self._free for page in block_table.pages) > self.free:
            return None
        for page in block_table.pages:
            self._free.pop(page, None)
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1
        self.grow(block_table, length)
        return block_table

    def grow(self, block_table: BlockTable, length: int) -> bool:
        """Grow a block table to `length` tokens, if there are enough pages."""
        if (missing := self._missing(block_table, length)) > self.free:
            return False
        for _ in range(missing):
            page, _ = self._free.popitem(last=False)
            if page in self._keys:
                del self._known[self._keys.pop(page)]
            self._ref_counts[page] = 1
            block_table.pages.append(page)
        return True

    def cache_full_pages(self, block_table: BlockTable, tokens: Sequence[int], written: int) -> None:
        """Add a sequence's full pages to the prefix cache.

        The first `written` tokens will be in their pages by the time that a later reader looks.
        """
        while self._shares and (block_table.cached + 1) * self.size <= min(written, len(tokens)):
            key, page = self._key(block_table, tokens), block_table.pages[block_table.cached]
            if key not in self._known:
                self._known[key], self._keys[page] = (page, next(self._numbers)), key
            block_table.cached, block_table.prefix = block_table.cached + 1, self._known[key][1]

    def release(self, block_table: BlockTable) -> None:
        for page in reversed(block_table.pages):  # the start of a prefix outlasts its end
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._keys)
        block_table.pages.clear()

    def _missing(self, block_table: BlockTable, length: int) -> int:
        return ceil_div(length, self.size) - len(block_table.pages)

    def _key(self, block_table: BlockTable, tokens: Sequence[int]) -> _Key:
        return block_table.prefix, tuple(tokens[block_table.cached * self.size : (block_table.cached + 1) * self.size])
