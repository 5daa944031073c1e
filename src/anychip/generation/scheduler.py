"""The scheduler for continuous batching, with chunked prefill and preemption.

It picks the tokens of the next step while the last step may still be running.

Sequences are served in the order of their arrival, and the youngest is preempted when an older one needs its pages. So
the oldest always advances, and none starves.
"""

from collections import deque
from dataclasses import dataclass, field

from anychip.core.paging import SequenceChunk
from anychip.core.sizes import ceil_div
from anychip.generation.kv_cache import BlockManager, BlockTable


@dataclass(eq=False)
class Sequence:
    """The scheduler's state of one request."""

    tokens: list[int]  # the prompt, and then those that have come back from the device
    limit: int  # on their number
    salt: str = ""  # it shares pages only with sequences of the same salt
    length: int = 0  # with those that planned steps will choose
    num_computed_tokens: int = 0  # tokens that planned steps put into its pages
    row: int = 0  # of its latest choice, in that step
    block_table: BlockTable = field(default_factory=BlockTable)
    num_cached_tokens: int | None = None  # tokens of the prompt that were found in the cache


@dataclass
class SchedulerOutput:
    """The chunks that one step computes, and the sequences that it samples a token for."""

    chunks: list[SequenceChunk] = field(default_factory=list)
    sampled: list[Sequence] = field(default_factory=list)  # by row


class Scheduler:
    """A first-come, first-served scheduler that mixes prefill and decode in one step."""

    def __init__(self, pages: BlockManager, max_num_seqs: int, max_num_batched_tokens: int):
        """The limits are for one step."""
        self.pages, self._max_num_seqs, self._max_num_batched_tokens = pages, max_num_seqs, max_num_batched_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. It must fit in the cache when it is alone."""
        sequence.length = len(sequence.tokens)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence, even from a running step: a later step cannot touch its pages any sooner."""
        self.pages.cache_full_pages(sequence.block_table, sequence.tokens, sequence.num_computed_tokens)
        self._free(sequence)
        if sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> SchedulerOutput:
        """Choose the next step's tokens.

        The tokens of every step but the last one must have been appended to their sequences.
        """
        step, room, preemptions = SchedulerOutput(), self._max_num_batched_tokens, self.preemptions
        for sequence in self.running:  # which only loses sequences that it has not reached
            if room and sequence.length < sequence.limit and self._make_room(sequence):
                room -= self._schedule_chunk(sequence, room, step)
        while self.waiting and room and len(self.running) < self._max_num_seqs and preemptions == self.preemptions:
            sequence = self.waiting[0]
            if sequence.length == sequence.limit:
                break
            if not (block_table := self.pages.allocate(sequence.tokens, sequence.length, sequence.salt)):
                break
            sequence.block_table, sequence.num_computed_tokens = block_table, block_table.cached * self.pages.size
            sequence.num_cached_tokens = (
                sequence.num_computed_tokens if sequence.num_cached_tokens is None else sequence.num_cached_tokens
            )
            self.running.append(self.waiting.popleft())
            room -= self._schedule_chunk(sequence, room, step)
        return step

    def _make_room(self, sequence: Sequence) -> bool:
        """Find pages for a sequence, preempting the youngest ones. Returns whether it is still running."""
        while not self.pages.grow(sequence.block_table, sequence.length):
            self._free(youngest := self.running[-1])
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _free(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.pages.release(sequence.block_table)
            sequence.num_computed_tokens = 0

    def _schedule_chunk(self, sequence: Sequence, room: int, step: SchedulerOutput) -> int:
        first, end = sequence.num_computed_tokens, min(sequence.length, sequence.num_computed_tokens + room)
        tokens = sequence.tokens[first:end] + [-1 - sequence.row] * (end > len(sequence.tokens))
        step.chunks.append(
            SequenceChunk(
                tokens, first, sequence.block_table.pages[: ceil_div(end, self.pages.size)], end == sequence.length
            )
        )
        sequence.num_computed_tokens = end
        self.pages.cache_full_pages(sequence.block_table, sequence.tokens, end)
        if end == sequence.length:
            sequence.length, sequence.row = end + 1, len(step.sampled)
            step.sampled.append(sequence)
        return end - first
