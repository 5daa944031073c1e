"""The scheduler and the cache's manager, against a make-believe device whose cache records what was written where."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anychip.core.paging import CacheGroup, first_kept_page
from anychip.errors import DeviceError
from anychip.generation import kv_cache_size
from anychip.generation.kv_cache import KVCacheManager
from anychip.generation.scheduler import Scheduler
from anychip.generation.sequence import Embedded, Sequence

SIZE, LONGEST = 2, 40
FULL, SLIDING, RECURRENT, CROSS = (
    CacheGroup(kind, (0,), window) for kind, window in [("full", 0), ("sliding", 3), ("recurrent", 0), ("cross", 5)]
)


def following(prefix):
    """The model. It has so few tokens that sequences often run alike."""
    return hash(tuple(prefix)) % 7 // 5


class Device:
    """A slot holds the whole prefix that its keys or its state depend on, so a wrongly shared page is seen."""

    def __init__(self, groups):
        self.groups, self.slots, self.choices = groups, defaultdict(dict), []

    def step(self, chunks, prefixes):
        """`prefixes` are what each chunk should go on from, with the encoder's input first."""
        wholes = [
            (*prefix, *(token if token >= 0 else self.choices[-1 - token] for token in chunk.tokens))
            for chunk, prefix in zip(chunks, prefixes, strict=True)
        ]
        for number, group in enumerate(self.groups):
            slots, writes, reads = self.slots[number], [], []
            for chunk, whole in zip(chunks, wholes, strict=True):
                written, read = getattr(self, group.kind)(group, chunk, chunk.groups[number], whole)
                writes, reads = writes + written, reads + read
                others = [each.groups[number] for each in chunks if each is not chunk]
                assert group.kind != "recurrent" or not {*dict(written)} & {each.source for each in others}
            assert len(dict(writes)) == len(writes)
            known = dict(slots) if group.kind == "recurrent" else slots
            slots.update(writes)
            assert all(known[slot] == value for slot, value in reads)
        self.choices = [following(whole) for chunk, whole in zip(chunks, wholes, strict=True) if chunk.wanted]
        return self.choices

    def full(self, group, chunk, pages, whole):
        first = first_kept_page(chunk.first, group.window, SIZE)
        assert pages.dropped <= first
        places = range(first * SIZE, len(whole) - 1)
        every = [((pages.numbers[n // SIZE - pages.dropped], n % SIZE), whole[: n + 2]) for n in places]
        return every[-len(chunk.tokens) :], every

    sliding = full

    def recurrent(self, group, chunk, states, whole):
        assert bool(states.source) == bool(chunk.first) and len(whole) - 2 in states.saves
        reads = [(states.source, whole[: chunk.first + 1])] * bool(chunk.first)
        return [(slot, whole[: n + 2]) for n, slot in states.saves.items()], reads

    def cross(self, group, chunk, encoded, whole):
        every = [((encoded.numbers[n // SIZE], n % SIZE), (whole[0], n)) for n in range(encoded.length)]
        return every * (encoded.embeddings is not None), every


class Watched(Scheduler):
    """It notes the sequence of each chunk."""

    def _schedule_chunk(self, sequence, *others):
        self.order.append(sequence)
        return super()._schedule_chunk(sequence, *others)


def assert_accounted(scheduler):
    for number, manager in enumerate(scheduler.cache.managers):
        held = Counter([page for each in scheduler.running for page in each.held[number].pages])
        held.update(getattr(manager, "_in_use", ()))
        assert manager.pool._ref_counts == held
        assert sorted([*held, *manager.pool._free]) == list(range(1, manager.pool.count + 1))
    assert not any(each.held for each in scheduler.waiting)


REQUESTS = st.tuples(
    st.integers(0, 12),  # the turn that it arrives in
    st.lists(st.sampled_from([0, 0, 0, 0, 1]), min_size=1, max_size=26),
    st.integers(1, 14),  # tokens to generate
    st.none() | st.integers(0, 20),  # turns until it is cancelled
    st.integers(3, 5),  # the encoder's input
)
GROUPS = [[FULL], [SLIDING], [FULL, SLIDING], [FULL, RECURRENT], [FULL, CROSS], [FULL, SLIDING, RECURRENT, CROSS]]
LEAST = {FULL: LONGEST // SIZE, SLIDING: 8, RECURRENT: kv_cache_size._needed(RECURRENT, 1, 1), CROSS: 3}


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    st.lists(REQUESTS, min_size=1, max_size=10),
    st.sampled_from(GROUPS),
    st.lists(st.integers(0, 20), min_size=4, max_size=4),
    st.integers(1, 6),
    st.integers(1, 20),
)
def test_every_request_is_answered_rightly_and_in_its_turn(requests, groups, spare, max_num_seqs, max_tokens):
    counts = [LEAST[group] + more for group, more in zip(groups, spare, strict=False)]
    scheduler, device = Watched(KVCacheManager(groups, counts, SIZE), max_num_seqs, max_tokens), Device(groups)
    inputs = [length * (CROSS in groups) for *_, length in requests]
    sequences = [
        Sequence(list(prompt), len(prompt) + count, encoder=Embedded(bytes(n), lambda n=n: np.zeros(n)) if n else None)
        for (_, prompt, count, *_), n in zip(requests, inputs, strict=True)
    ]
    live, flying, turn = [], [], 0
    while live or turn <= 13:
        for sequence, (arrives, _, _, lasts, _) in zip(sequences, requests, strict=True):
            if turn == arrives:
                scheduler.add(sequence)
                live.append(sequence)
            if lasts is not None and turn == arrives + lasts and sequence in live:
                scheduler.remove(sequence)
                live.remove(sequence)
        oldest = live and live[0].length < live[0].limit and live[0]
        before = oldest and oldest.num_computed_tokens
        scheduler.order = order = []
        step = scheduler.schedule()
        assert not oldest or oldest.num_computed_tokens > before  # so none starves
        assert sum(len(chunk.tokens) for chunk in step.chunks) <= max_tokens and len(step.chunks) <= max_num_seqs
        prefixes = [
            (inputs[sequences.index(each)], *each.tokens[: chunk.first])
            for each, chunk in zip(order, step.chunks, strict=True)
        ]
        landed, flying = flying, list(zip(step.sampled, device.step(step.chunks, prefixes), strict=True))
        for sequence, token in landed:
            if sequence in live:
                assert token == following([inputs[sequences.index(sequence)], *sequence.tokens])
                sequence.tokens.append(token)
                if len(sequence.tokens) == sequence.limit:
                    scheduler.remove(sequence)
                    live.remove(sequence)
        assert_accounted(scheduler)
        turn += 1
    scheduler.schedule()
    assert scheduler.cache.free == sum(counts) and not scheduler.running and not scheduler.waiting


def test_a_prefix_is_reused_within_a_step_and_outlives_its_sequence():
    scheduler = Scheduler(KVCacheManager([FULL], [6], 4), 4, 100)
    first, second, other, third = (Sequence([start, *range(8)], 20) for start in (0, 0, 1, 0))
    scheduler.add(first)
    scheduler.add(second)
    chunks = scheduler.schedule().chunks
    assert [(chunk.first, list(chunk.groups[0].numbers)) for chunk in chunks] == [(0, [1, 2, 3]), (8, [1, 2, 4])]
    for leaving, arriving in (([first, second], other), ([other], third)):
        for sequence in leaving:
            scheduler.remove(sequence)
        scheduler.add(arriving)
        scheduler.schedule()
    assert (other.num_cached_tokens, third.num_cached_tokens) == (0, 8)


def prefill(scheduler, tokens, **more):
    scheduler.add(sequence := Sequence(tokens, len(tokens) + 1, **more))
    chunks = []
    while step := scheduler.schedule().chunks:
        chunks += step
    scheduler.remove(sequence)
    return chunks


def test_a_window_holds_few_pages_however_long_the_sequence_is():
    chunks = prefill(Scheduler(KVCacheManager([SLIDING], [9], SIZE), 4, 100), list(range(500)))
    assert sum(len(chunk.tokens) for chunk in chunks) == 500 and chunks[-1].groups[0].dropped > 240


def test_recurrent_state_is_kept_where_prompts_part():
    scheduler = Scheduler(KVCacheManager([FULL, RECURRENT], [500, 40], SIZE), 4, 100)
    assert [prefill(scheduler, [0] * 38 + [n] * 90)[0].first for n in (1, 2, 3, 3)] == [0, 32, 38, 126]


def test_a_bidirectional_image_is_never_cut_and_is_part_of_the_prefix():
    scheduler = Scheduler(KVCacheManager([FULL], [500], SIZE), 4, 6)

    def chunks(digest):
        image = Embedded(digest, lambda: np.zeros((9, 1)), 4, 9, bidirectional=True)
        return [(chunk.first, len(chunk.tokens)) for chunk in prefill(scheduler, [0] * 17, images=(image,))]

    assert chunks(b"cat") == [(0, 4), (4, 9), (13, 4)]
    assert chunks(b"dog") == [(4, 9), (13, 4)] and chunks(b"cat") == [(16, 1)]


def test_an_input_that_is_too_large_for_the_device_fails_alone():
    def too_large():
        raise DeviceError("out of memory")

    scheduler = Scheduler(KVCacheManager([FULL, CROSS], [20, 9], SIZE), 4, 30)
    good = Sequence([0] * 7, 9, encoder=Embedded(b"a", lambda: np.zeros(3)))
    bad = [
        Sequence([0] * 7, 9, encoder=Embedded(b"a", too_large)),  # it finds the other one's pages
        Sequence([1] * 7, 9, encoder=good.encoder, images=(Embedded(b"b", too_large, 2, 3),)),
    ]
    for each in (good, *bad):
        scheduler.add(each)
    step = scheduler.schedule()
    assert step.sampled == [good] and [each for each, _ in step.refused] == bad and not scheduler.waiting
    assert_accounted(scheduler)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.lists(REQUESTS, min_size=1, max_size=6),
    st.sampled_from(GROUPS[:4]),
    st.lists(st.integers(0, 20), min_size=2, max_size=2),
    st.integers(2, 20),
    st.randoms(),
)
def test_rejected_drafts_leave_no_trace(requests, groups, spare, max_tokens, random):
    counts = [LEAST[group] + more for group, more in zip(groups, spare, strict=False)]
    scheduler, device = Watched(KVCacheManager(groups, counts, SIZE), 3, max_tokens), Device(groups)
    live = [Sequence(list(prompt), len(prompt) + count) for _, prompt, count, *_ in requests * 2]
    for sequence in live:
        scheduler.add(sequence)
    while live:
        for each in scheduler.running:
            for _ in range(min(random.randrange(5), each.limit - each.length - 1)):
                if each.num_computed_tokens + 1 == each.length:
                    each.drafts.append(following([0, *each.tokens, *each.drafts]) ^ (random.random() < 0.3))
        scheduler.order = order = []
        step = scheduler.schedule()
        assert 0 < sum(len(chunk.tokens) for chunk in step.chunks) <= max_tokens
        device.step(step.chunks, [(0, *x.tokens[: chunk.first]) for x, chunk in zip(order, step.chunks, strict=True)])
        assert step.rows == sum(chunk.wanted for chunk in step.chunks) == sum(1 + len(x.drafts) for x in step.sampled)
        for each in step.sampled:
            drafts, each.drafts, made = each.drafts, [], [following([0, *each.tokens])]
            while made == drafts[: len(made)]:
                made.append(following([0, *each.tokens, *made]))
            if drafts:
                scheduler.cache.rewind(each, len(each.tokens) + len(made) - 1)
            each.tokens += made
            each.length = len(each.tokens)
            if each.length == each.limit:
                scheduler.remove(each)
                live.remove(each)
        assert_accounted(scheduler)
    scheduler.schedule()
    assert scheduler.cache.free == sum(counts)


@pytest.mark.parametrize("known", [True, False])
def test_many_sequences_start_only_as_fast_as_the_cache_can_finish_them(known):
    class Answer(Sequence):
        expected_length = 104 if known else None

    scheduler = Scheduler(KVCacheManager([FULL], [2600], 4), 1000, 4000)
    for n in range(1000):
        scheduler.add(Answer([n] * 4, 104, prompt=4))
    scheduler.answer_lengths.add(100)
    sizes = []
    while (step := scheduler.schedule()).chunks:
        sizes.append(sum(len(chunk.tokens) for chunk in step.chunks))
        for each in step.sampled:
            each.tokens.append(0)
            if len(each.tokens) == each.limit:
                scheduler.remove(each)
    assert sum(sizes) < 1.02 * 1000 * 103 and len(sizes) < 1100  # little is computed again, and the cache is used
