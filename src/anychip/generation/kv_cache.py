"""Who has which page of the cache. A full page is known by the tokens up to its end, so others can share it.

A salt comes before the first token, so sequences with different salts share nothing.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from anychip.core.sizes import ceil_div

_Key = tuple[int | str, tuple[int, ...]]  # what stands for the prefix before a page, and the page's tokens


@dataclass
class Holding:
    """One sequence's pages."""

    pages: list[int] = field(default_factory=list)
    named: int = 0  # how many of them are known by their tokens
    prefix: int | str = ""  # the number that stands for the tokens in those, or the salt while there are none


class PageTable:
    def __init__(self, count: int, size: int, shares: bool = True):
        """Pages are numbered from 1, and hold `size` tokens."""
        self.count, self.size, self._shares = count, size, shares
        self._holders: dict[int, int] = {}
        self._free = OrderedDict.fromkeys(range(1, count + 1))  # those that are least worth keeping first
        self._known: dict[_Key, tuple[int, int]] = {}  # a page, and the number of the prefix that it ends
        self._keys: dict[int, _Key] = {}
        self._numbers = itertools.count(1)

    @property
    def free(self) -> int:
        return len(self._free)

    def admit(self, tokens: Sequence[int], length: int, salt: str = "") -> Holding | None:
        """Pages for `length` tokens, if there are enough. Its `named` ones are ready, and leave at least one token."""
        holding = Holding(prefix=salt)
        while (holding.named + 1) * self.size < length and (found := self._known.get(self._key(holding, tokens))):
            holding.pages.append(found[0])
            holding.named, holding.prefix = holding.named + 1, found[1]
        if self._missing(holding, length) + sum(page in self._free for page in holding.pages) > self.free:
            return None
        for page in holding.pages:
            self._free.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        self.grow(holding, length)
        return holding

    def grow(self, holding: Holding, length: int) -> bool:
        """To `length` tokens, if there are enough pages."""
        if (missing := self._missing(holding, length)) > self.free:
            return False
        for _ in range(missing):
            page, _ = self._free.popitem(last=False)
            if page in self._keys:
                del self._known[self._keys.pop(page)]
            self._holders[page] = 1
            holding.pages.append(page)
        return True

    def name(self, holding: Holding, tokens: Sequence[int], written: int) -> None:
        """The first `written` tokens will be in their pages by the time that a later reader looks."""
        while self._shares and (holding.named + 1) * self.size <= min(written, len(tokens)):
            key, page = self._key(holding, tokens), holding.pages[holding.named]
            if key not in self._known:
                self._known[key], self._keys[page] = (page, next(self._numbers)), key
            holding.named, holding.prefix = holding.named + 1, self._known[key][1]

    def release(self, holding: Holding) -> None:
        for page in reversed(holding.pages):  # the start of a prefix outlasts its end
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._keys)
        holding.pages.clear()

    def _missing(self, holding: Holding, length: int) -> int:
        return ceil_div(length, self.size) - len(holding.pages)

    def _key(self, holding: Holding, tokens: Sequence[int]) -> _Key:
        return holding.prefix, tuple(tokens[holding.named * self.size : (holding.named + 1) * self.size])
