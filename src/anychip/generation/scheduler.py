"""The scheduler for continuous batching, with chunked prefill and preemption.

It picks the tokens of the next step while the last step may still be running.

Sequences are served in the order of their arrival, and the youngest is preempted when an older one needs its pages. So
the oldest always advances, and none starves.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from anychip.core.paging import MAX_ROWS, Encoded, ImageRows, SequenceChunk
from anychip.errors import AnychipError, DeviceError, InputError
from anychip.generation import admission
from anychip.generation.cache_groups import Attention
from anychip.generation.kv_cache import KVCacheManager
from anychip.generation.sequence import Sequence


class Scored(NamedTuple):
    """Rows of a step that give the logprobs of a prompt's next tokens."""

    sequence: Sequence
    positions: range
    row: int  # the first


@dataclass
class SchedulerOutput:
    """The chunks that one step computes, and the sequences that it samples a token for."""

    chunks: list[SequenceChunk] = field(default_factory=list)
    sampled: list[Sequence] = field(default_factory=list)  # in the order of their rows: one, and one for each draft
    scored: list[Scored] = field(default_factory=list)  # their rows lie between those
    rows: int = 0
    refused: list[tuple[Sequence, AnychipError]] = field(default_factory=list)  # by their encoder, and dropped


class Scheduler:
    """A first-come, first-served scheduler that mixes prefill and decode in one step."""

    def __init__(
        self, cache: KVCacheManager, max_num_seqs: int, max_num_batched_tokens: int, splits: bool = False,
        max_scored: int = 1,
    ):  # fmt: skip
        """The limits are for one step. Only a bidirectional image may take a step past its tokens.

        A device that `splits` shares out the keys of a lone token, so drafts are given to it one by one.
        """
        self.cache, self._max_num_seqs, self._max_num_batched_tokens = cache, max_num_seqs, max_num_batched_tokens
        self._max_scored = max_scored
        self._forecast: admission.Forecast | None = None
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions, self.answer_lengths, self._splits = 0, admission.AnswerLengths(), splits

    def emptied(self) -> "Scheduler":
        """One with the same limits and counters, and with nothing in its queues or its cache."""
        limits = self._max_num_seqs, self._max_num_batched_tokens, self._splits, self._max_scored
        other = Scheduler(self.cache.emptied(), *limits)
        other.preemptions = self.preemptions
        return other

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
        for number, sequence in enumerate(self.running, 1):  # which only loses sequences that it has not reached
            own = self._room_to_score(room, step) if sequence.unscored else room
            if own > 0 and sequence.length < sequence.limit and (end := self._make_room(sequence, own)):
                if sequence.drafts:
                    end = self._with_drafts(sequence, end, room - (len(self.running) - number))
                room = self._schedule_chunk(sequence, end, step, room)
        position, self._forecast = 0, None
        while position < len(self.waiting) and room > 0 and (preemptions == self.preemptions or not step.chunks):
            if (sequence := self.waiting[position]).length == sequence.limit:
                position += 1
            elif len(self.running) < self._max_num_seqs and (reach := self._start(sequence, room, step)) != 0:
                del self.waiting[position]
                if reach:
                    self.running.append(sequence)
                    room = self._schedule_chunk(sequence, reach, step, room)
            elif step.chunks or not self._preempt_paused():
                break
            else:
                position = 0
        return step

    def _room_to_score(self, room: int, step: SchedulerOutput) -> int:
        """The tokens that a prompt may add if each of them gets a row."""
        return min(room, self._max_scored - sum(len(each.positions) for each in step.scored), MAX_ROWS - step.rows)

    def _start(self, sequence: Sequence, room: int, step: SchedulerOutput) -> int | None:
        """The end of a waiting sequence's first chunk. It is 0 if there is no room, and `None` if it is refused."""
        if sequence.unscored and not (room := self._room_to_score(room, step)):
            return 0
        try:
            _ = sequence.encoder and sequence.encoder.embeddings  # which may fail, so no page is held yet
            self.cache.start(sequence)
            if end := self._reach(sequence, room) if self._admits(sequence) else 0:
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

    def _admits(self, sequence: Sequence) -> bool:
        """Only full attention's pages grow with a sequence."""
        manager = self.cache.managers[0]
        if len(self.running) < admission.FEW or not isinstance(manager, Attention) or manager.window:
            return True
        self._forecast = self._forecast or admission.Forecast(self.running, self.answer_lengths)
        free = manager.pool.free * self.cache.size - (sequence.length - sequence.num_computed_tokens)
        return self._forecast.admit(sequence, free)

    def _with_drafts(self, sequence: Sequence, end: int, room: int) -> int:
        """The end of a chunk with as many of its drafts as fit. The others are dropped, and preempt nothing."""
        assert end == sequence.length == len(sequence.tokens)
        sequence.num_certain_tokens = end
        count = max(self.cache.reach(sequence, end + min(len(sequence.drafts), room - 1)) - end, 0)
        del sequence.drafts[count:]
        if not count:
            self.cache.rewind(sequence, end)
        return end + count

    def _reach(self, sequence: Sequence, room: int) -> int:
        """The end of a sequence's next chunk, or 0 if there are no pages. It never cuts a bidirectional image."""
        first = sequence.num_computed_tokens
        end = min(sequence.length, first + room)
        if not sequence.images:
            end = self.cache.reach(sequence, end)
            return end if end > first else 0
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
        sequence.drafts = []
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _schedule_chunk(self, sequence: Sequence, end: int, step: SchedulerOutput, room: int) -> int:
        """Returns the room that is left. An encoder's embeddings take some too."""
        first, offsets, drafts = sequence.num_computed_tokens, sequence.rope_offsets, sequence.drafts
        tokens = sequence.tokens[first:end]
        if end > len(sequence.tokens):
            tokens += drafts or [-1 - sequence.row]
        images = [
            ImageRows(image.start, image.embeddings, image.bidirectional, image.is_text)
            for image in sequence.images
            if image.start < end and first < image.end
        ]
        offsets = None if offsets is None else offsets[np.arange(first, end).clip(max=len(offsets) - 1)]
        groups, wanted = self.cache.extend(sequence, end), max(end + 1 - sequence.length, 0)
        decodes, rows = self._splits and wanted > 1, wanted
        if sequence.unscored and (positions := sequence.unscored[: max(end - sequence.unscored.start, 0)]):
            step.scored.append(Scored(sequence, positions, step.rows))
            sequence.unscored, rows = sequence.unscored[len(positions) :], rows + len(positions)
            step.rows += len(positions)
        step.chunks.append(SequenceChunk(tokens, first, groups, rows, images, offsets, sequence.adapter, decodes))
        if wanted:
            sequence.length, sequence.row = sequence.length + 1, step.rows
            step.sampled.append(sequence)
            step.rows += wanted
        last = groups[-1]
        room -= end - first + (last.length if isinstance(last, Encoded) and last.embeddings is not None else 0)
        return min(room, MAX_ROWS - step.rows) if step.scored else room
