"""How each kind of layer uses its pages: which it needs for a chunk, and which a later sequence can start from."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import Any

from anychip.core.paging import CacheGroup, Encoded, Pages, States, first_kept_page
from anychip.core.sizes import ceil_div, power_of_two
from anychip.generation.block_pool import BlockPool
from anychip.generation.sequence import Sequence

_SNAPSHOTS = 8  # of the recurrent state, at most, evenly spread over a prompt


@dataclass
class Held:
    """One sequence's pages in one group."""

    pages: MutableSequence[int] = field(default_factory=list)
    dropped: int = 0  # pages before those
    named: int = 0  # pages from the start that have their keys


class Manager(ABC):
    """The manager of one group, whose pages hold `size` tokens. A prefix is counted in pages."""

    def __init__(self, group: CacheGroup, count: int, size: int):
        self.pool, self.window, self._size = BlockPool(count), group.window, size

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        """The longest prefix, up to `most`, that this group can go on from."""
        return most

    @abstractmethod
    def start(self, sequence: Sequence, hit: int, shared: int) -> Held:
        """Hold what it needs of a prefix. Other sequences had the first `shared` pages of tokens in common with it."""

    @abstractmethod
    def reach(self, sequence: Sequence, held: Any, end: int) -> int:
        """How far towards `end` there are pages for its next chunk."""

    @abstractmethod
    def extend(self, sequence: Sequence, held: Any, end: int) -> Pages | States | Encoded:
        """Take the pages for a chunk that is within reach."""

    def publish(self, sequence: Sequence, held: Held) -> None:  # noqa: B027
        """Let later sequences find its full pages. They will be written by the time that a reader looks."""

    def rewind(self, sequence: Sequence, held: Any, end: int) -> None:  # noqa: B027
        """Take back the tokens from `end` on, which were not certain. Those before it now are."""

    def begin_step(self) -> None:  # noqa: B027
        """The last step has been scheduled, and so comes before anything that is scheduled from now on."""


class Attention(Manager):
    """Full or sliding attention. Full attention takes a whole prompt's pages at once, so that it can finish."""

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        hit = run = 0
        for pages in range(1, most + 1):
            run = run + 1 if self.pool.find(sequence.digest(pages, self._size)) else 0
            if run >= pages - self._first(pages * self._size):
                hit = pages
            elif not self.window:
                break
        return hit

    def start(self, sequence: Sequence, hit: int, shared: int) -> Held:
        first = self._first(hit * self._size)
        pages = [self.pool.find(sequence.digest(n + 1, self._size)) or 0 for n in range(first, hit)]
        self.pool.hold(pages)
        return Held(array("i", pages), first, hit)  # which a step copies whole

    def reach(self, sequence: Sequence, held: Held, end: int) -> int:
        settled = min(sequence.num_computed_tokens, sequence.num_certain_tokens)
        if self.window and (count := self._first(settled) - held.dropped) > 0:
            self.pool.release(held.pages[:count])
            held.pages, held.dropped = held.pages[count:], held.dropped + count
        room = (held.dropped + len(held.pages) + self.pool.free) * self._size
        return min(end, room) if self.window or room >= sequence.length else 0

    def extend(self, sequence: Sequence, held: Held, end: int) -> Pages:
        used = (end - 1) // self._size + 1 - held.dropped
        needed = used if self.window or end >= sequence.length else ceil_div(sequence.length, self._size)
        if needed > len(held.pages):
            held.pages.extend(self.pool.take(needed - len(held.pages)))
        return Pages(held.pages[:used], held.dropped)

    def publish(self, sequence: Sequence, held: Held) -> None:
        known = min(sequence.num_computed_tokens, len(sequence.tokens), sequence.num_certain_tokens)
        held.named = max(held.named, held.dropped)
        while (held.named + 1) * self._size <= known:
            self.pool.name(held.pages[held.named - held.dropped], sequence.digest(held.named + 1, self._size))
            held.named += 1

    def _first(self, position: int) -> int:
        return first_kept_page(position, self.window, self._size)


class Cross(Manager):
    """Attention to an encoder's result. Sequences with the same input share its pages, as the beams of a search do."""

    def start(self, sequence: Sequence, hit: int, shared: int) -> Held:
        found = [self.pool.find(key) for key in self._keys(sequence)]
        pages = list(filter(None, found)) if all(found) else []
        self.pool.hold(pages)
        return Held(pages)

    def reach(self, sequence: Sequence, held: Held, end: int) -> int:
        return end if held.pages or len(self._keys(sequence)) <= self.pool.free else 0

    def extend(self, sequence: Sequence, held: Held, end: int) -> Encoded:
        assert sequence.encoder is not None
        embeddings = sequence.encoder.embeddings
        if held.pages:
            return Encoded(held.pages, len(embeddings))
        held.pages = self.pool.take(len(keys := self._keys(sequence)))
        for page, key in zip(held.pages, keys, strict=True):
            self.pool.name(page, key)
        return Encoded(held.pages, len(embeddings), embeddings)

    def _keys(self, sequence: Sequence) -> list[tuple[bytes, int]]:
        assert sequence.encoder is not None
        root = sequence.digest(0, self._size)
        return [(root, n) for n in range(ceil_div(len(sequence.encoder.embeddings), self._size))]


@dataclass
class _HeldState(Held):
    """Its first page is the slot of its state after the certain tokens. Each later token's state follows."""

    is_snapshot: bool = False  # so that first slot may only be read
    wanted: frozenset[int] = frozenset()  # the prefixes of its prompt that are worth a snapshot
    prompt: int = 0


class Recurrent(Manager):
    """Recurrent state, which cannot be cut back. So a prefix is reused only from a snapshot at its end.

    A prompt leaves some on its way, one where it parts from earlier prompts, and one at its last full page. An answer
    keeps one at its latest full page.
    """

    def __init__(self, group: CacheGroup, count: int, size: int):
        super().__init__(group, count, size)
        self._in_use: list[int] = []  # by the last step
        self._snapshots: list[tuple[Sequence, int, int, bool]] = []  # with the prefix, the slot, and if it replaces one

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        return next((n for n in range(most, 0, -1) if self.pool.find(sequence.digest(n, self._size))), 0)

    def start(self, sequence: Sequence, hit: int, shared: int) -> Held:
        pages = [self.pool.find(sequence.digest(hit, self._size)) or 0] if hit else []
        self.pool.hold(pages)
        last = (sequence.length - 1) // self._size
        stride = power_of_two(ceil_div(max(last, 1), _SNAPSHOTS))
        wanted = frozenset({*range(stride, last, stride), shared, last})
        return _HeldState(pages, is_snapshot=bool(hit), wanted=wanted, prompt=last)

    def reach(self, sequence: Sequence, held: _HeldState, end: int) -> int:
        first, certain, free = sequence.num_computed_tokens, sequence.num_certain_tokens, self.pool.free
        if first >= certain:
            return min(end, first + free)
        return min(end, certain + max(free - 1, 0)) if free or (held.pages and not held.is_snapshot) else 0

    def extend(self, sequence: Sequence, held: _HeldState, end: int) -> States:
        source, first = held.pages[-1] if held.pages else 0, sequence.num_computed_tokens
        sure = max(min(end, sequence.num_certain_tokens), first)
        tentative = self.pool.take(end - sure)
        held.is_snapshot |= first < sure < end  # a kernel may save to the slot that it reads only at the run's end
        saves = self._advance(sequence, held, sure) if first < sure else {}
        held.pages += tentative
        return States(source, saves | dict(enumerate(tentative, sure)))

    def rewind(self, sequence: Sequence, held: _HeldState, end: int) -> None:
        if len(held.pages) < 2:
            return
        certain, slots = sequence.num_certain_tokens, held.pages
        for count in range(certain + 1, end + 1):
            if count % self._size == 0:
                self._note_snapshot(sequence, held, count // self._size, slots[count - certain])
                self.pool.hold([slots[count - certain]])
        held.pages = [slots.pop(end - certain)]
        held.is_snapshot = held.is_snapshot if end == certain else end % self._size == 0
        self._in_use += slots

    def _advance(self, sequence: Sequence, held: _HeldState, end: int) -> dict[int, int]:
        """The saves of certain tokens."""
        size = self._size
        if held.is_snapshot or not held.pages:
            self._in_use += held.pages
            held.pages, held.is_snapshot = self.pool.take(1), False
        saves = {end - 1: held.pages[0]}
        for pages in range(end // size, sequence.num_computed_tokens // size, -1):
            is_answer = pages > held.prompt
            # To go on from a snapshot, it will need another slot.
            if (is_answer or pages in held.wanted) and self.pool.free:
                if pages * size == end:
                    held.is_snapshot, slots = True, held.pages
                    self.pool.hold(slots)
                else:
                    slots = self.pool.take(1)
                saves[pages * size - 1] = slots[0]
                self._note_snapshot(sequence, held, pages, slots[0])
        return saves

    def _note_snapshot(self, sequence: Sequence, held: _HeldState, pages: int, slot: int) -> None:
        self._in_use.append(slot)
        self._snapshots.append((sequence, pages, slot, pages > held.prompt + 1))

    def begin_step(self) -> None:
        for sequence, pages, slot, replaces in self._snapshots:
            if pages * self._size <= len(sequence.tokens):
                self.pool.name(slot, sequence.digest(pages, self._size))
                if replaces:
                    self.pool.evict_first(sequence.digest(pages - 1, self._size))
        self.pool.release(self._in_use)
        self._snapshots, self._in_use = [], []


MANAGERS: dict[str, type[Manager]] = {"full": Attention, "sliding": Attention, "recurrent": Recurrent, "cross": Cross}
