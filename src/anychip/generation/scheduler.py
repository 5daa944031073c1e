"""The scheduler for continuous batching, with chunked prefill and preemption.

It picks the tokens of the next step while the last step may still be running.

Sequences are served in the order of their arrival, and the youngest is preempted when an older one needs its pages. So
the oldest always advances, and none starves.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from anychip.core.paging import Encoded, ImageRows, SequenceChunk
from anychip.errors import AnychipError, DeviceError, InputError
from anychip.generation.kv_cache import KVCacheManager
from anychip.generation.sequence import Sequence


@dataclass
class SchedulerOutput:
    """The chunks that one step computes, and the sequences that it samples a token for."""

    chunks: list[SequenceChunk] = field(default_factory=list)
    sampled: list[Sequence] = field(default_factory=list)  # by row
    refused: list[tuple[Sequence, AnychipError]] = field(default_factory=list)  # by their encoder, and dropped


class Scheduler:
    """A first-come, first-served scheduler that mixes prefill and decode in one step."""

    def __init__(self, cache: KVCacheManager, max_num_seqs: int, max_num_batched_tokens: int):
        """The limits are for one step. Only a bidirectional image may take a step past its tokens."""
        self.cache, self._max_num_seqs, self._max_num_batched_tokens = cache, max_num_seqs, max_num_batched_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence, first: bool = False) -> None:
        """Queue a sequence. It must fit in the cache when it is alone."""
        sequence.length = len(sequence.tokens)
        self.waiting.appendleft(sequence) if first else self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence, even from a running step: a later step cannot touch its pages any sooner."""
        if sequence.held:
            self.running.remove(sequence)
            self.cache.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> SchedulerOutput:
        """Choose the next step's tokens.

        The tokens of every step but the last one must have been appended to their sequences.
        """
        self.cache.begin_step()
        step, room, preemptions = SchedulerOutput(), self._max_num_batched_tokens, self.preemptions
        for sequence in self.running:  # which only loses sequences that it has not reached
            if room > 0 and sequence.length < sequence.limit and (end := self._make_room(sequence, room)):
                room -= self._schedule_chunk(sequence, end, step)
        position = 0
        while position < len(self.waiting) and room > 0 and (preemptions == self.preemptions or not step.chunks):
            if (sequence := self.waiting[position]).length == sequence.limit:
                position += 1
            elif len(self.running) < self._max_num_seqs and (reach := self._start(sequence, room, step)) != 0:
                del self.waiting[position]
                if reach:
                    self.running.append(sequence)
                    room -= self._schedule_chunk(sequence, reach, step)
            elif step.chunks or not self._preempt_paused():
                break
            else:
                position = 0
        return step

    def _start(self, sequence: Sequence, room: int, step: SchedulerOutput) -> int | None:
        """The end of a waiting sequence's first chunk. It is 0 if there is no room, and `None` if it is refused."""
        try:
            _ = sequence.encoder and sequence.encoder.embeddings  # which may fail, so no page is held yet
            self.cache.start(sequence)
            if end := self._reach(sequence, room):
                for image in sequence.images:
                    _ = image.end > sequence.num_computed_tokens and image.embeddings
        except (InputError, DeviceError) as error:  # an input may be too large for the device
            step.refused.append((sequence, error))
            self.cache.release(sequence)
            return None
        if not end:
            self.cache.release(sequence)
        elif sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        return end

    def _reach(self, sequence: Sequence, room: int) -> int:
        """The end of a sequence's next chunk, or 0 if there are no pages. It never cuts a bidirectional image."""
        first = sequence.num_computed_tokens
        end = min(sequence.length, first + room)
        whole = [image for image in sequence.images if image.bidirectional and image.end > first]
        end = next((max(end, image.end) for image in whole if image.start <= first), end)
        end = self.cache.reach(sequence, end)
        end = next((image.start for image in whole if image.start < end < image.end), end)
        return end if end > first else 0

    def _make_room(self, sequence: Sequence, room: int) -> int:
        """As `_reach`, preempting the youngest sequences. After 0, this one was among them."""
        while not (end := self._reach(sequence, room)):
            self._preempt(youngest := self.running[-1])
            if youngest is sequence:
                break
        return end

    def _preempt_paused(self) -> bool:
        """Make room for a beam whose siblings wait for it. Other paused sequences go on or end by themselves."""
        if paused := [each for each in self.running if each.awaits_siblings]:
            self._preempt(paused[-1])
        return bool(paused)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _schedule_chunk(self, sequence: Sequence, end: int, step: SchedulerOutput) -> int:
        """Returns the rows that it adds to the step, with an encoder's embeddings."""
        first, offsets = sequence.num_computed_tokens, sequence.rope_offsets
        tokens = sequence.tokens[first:end] + [-1 - sequence.row] * (end > len(sequence.tokens))
        images = [
            ImageRows(image.start, image.embeddings, image.bidirectional, image.is_text)
            for image in sequence.images
            if image.start < end and first < image.end
        ]
        offsets = None if offsets is None else offsets[np.arange(first, end).clip(max=len(offsets) - 1)]
        groups = self.cache.extend(sequence, end)
        step.chunks.append(
            SequenceChunk(tokens, first, groups, end == sequence.length, images, offsets, sequence.adapter)
        )
        if end == sequence.length:
            sequence.length, sequence.row = end + 1, len(step.sampled)
            step.sampled.append(sequence)
        last = groups[-1]
        return end - first + (last.length if isinstance(last, Encoded) and last.embeddings is not None else 0)
