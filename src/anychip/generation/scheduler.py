"""Which tokens of which sequences the next step takes. It is planned while the last step may still be running.

Sequences are served in the order of their arrival, and the youngest gives up its pages when an older one needs them. So
the oldest always advances, and none starves.
"""

from collections import deque
from dataclasses import dataclass, field

from anychip.core.paging import Run
from anychip.core.sizes import ceil_div
from anychip.generation.kv_cache import Holding, PageTable


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, and then those that have come back from the device
    limit: int  # on their number
    salt: str = ""  # it shares pages only with sequences of the same salt
    length: int = 0  # with those that planned steps will choose
    written: int = 0  # tokens that planned steps put into its pages
    row: int = 0  # of its latest choice, in that step
    holding: Holding = field(default_factory=Holding)
    reused: int | None = None  # tokens of the prompt that were found in the cache


@dataclass
class Step:
    runs: list[Run] = field(default_factory=list)
    choosers: list[Sequence] = field(default_factory=list)  # by row


class Scheduler:
    def __init__(self, pages: PageTable, most_sequences: int, most_tokens: int):
        """The limits are for one step."""
        self.pages, self._most_sequences, self._most_tokens = pages, most_sequences, most_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        """It must fit in the cache when it is alone."""
        sequence.length = len(sequence.tokens)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Also if it is in a step that is running, since a later step cannot touch its pages any sooner."""
        self.pages.name(sequence.holding, sequence.tokens, sequence.written)
        self._evict(sequence)
        if sequence in self.waiting:
            self.waiting.remove(sequence)

    def plan(self) -> Step:
        """The tokens of every step but the last one must have been appended to their sequences."""
        step, room, preemptions = Step(), self._most_tokens, self.preemptions
        for sequence in self.running:  # which only loses sequences that it has not reached
            if room and sequence.length < sequence.limit and self._make_room(sequence):
                room -= self._take(sequence, room, step)
        while self.waiting and room and len(self.running) < self._most_sequences and preemptions == self.preemptions:
            sequence = self.waiting[0]
            if sequence.length == sequence.limit:
                break
            if not (holding := self.pages.admit(sequence.tokens, sequence.length, sequence.salt)):
                break
            sequence.holding, sequence.written = holding, holding.named * self.pages.size
            sequence.reused = sequence.written if sequence.reused is None else sequence.reused
            self.running.append(self.waiting.popleft())
            room -= self._take(sequence, room, step)
        return step

    def _make_room(self, sequence: Sequence) -> bool:
        while not self.pages.grow(sequence.holding, sequence.length):
            self._evict(youngest := self.running[-1])
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _evict(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.pages.release(sequence.holding)
            sequence.written = 0

    def _take(self, sequence: Sequence, room: int, step: Step) -> int:
        first, end = sequence.written, min(sequence.length, sequence.written + room)
        tokens = sequence.tokens[first:end] + [-1 - sequence.row] * (end > len(sequence.tokens))
        step.runs.append(
            Run(tokens, first, sequence.holding.pages[: ceil_div(end, self.pages.size)], end == sequence.length)
        )
        sequence.written = end
        self.pages.name(sequence.holding, sequence.tokens, end)
        if end == sequence.length:
            sequence.length, sequence.row = end + 1, len(step.choosers)
            step.choosers.append(sequence)
        return end - first
