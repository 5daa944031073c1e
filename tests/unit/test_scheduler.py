"""The scheduler and the page table, against a make-believe device whose cache records what was written where."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from anychip.generation.kv_cache import BlockManager
from anychip.generation.scheduler import Scheduler, Sequence

SIZE = 4


def following(prefix):
    """The model. It has so few tokens that sequences often run alike."""
    return hash(tuple(prefix)) % 7 // 5


class Device:
    def __init__(self):
        self.slots, self.choices = {}, []

    def step(self, runs):
        """A slot holds the whole prefix that its keys depend on, so a wrongly shared page is seen."""
        written, choices = set(), []
        for run in runs:
            slots = [(run.pages[n // SIZE], n % SIZE) for n in range(run.first + len(run.tokens))]
            prefix = self.slots[slots[run.first - 1]] if run.first else ()
            for slot, token in zip(slots[run.first :], run.tokens, strict=True):
                assert slot not in written
                written.add(slot)
                self.slots[slot] = prefix = (*prefix, token if token >= 0 else self.choices[-1 - token])
            assert [self.slots[slot] for slot in slots] == [prefix[: n + 1] for n in range(len(prefix))]
            choices += [following(prefix)] * run.wanted
        self.choices = choices
        return choices


def assert_accounted(scheduler):
    table, held = scheduler.pages, Counter(page for each in scheduler.running for page in each.block_table.pages)
    assert table._ref_counts == held and sorted([*held, *table._free]) == list(range(1, table.count + 1))
    assert not any(each.block_table.pages for each in scheduler.waiting)


REQUESTS = st.tuples(
    st.integers(0, 12),  # the turn that it arrives in
    st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=14),
    st.integers(1, 10),  # tokens to generate
    st.none() | st.integers(0, 20),  # turns until it is cancelled
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.lists(REQUESTS, min_size=1, max_size=12),
    st.integers(6, 12),
    st.integers(1, 6),
    st.integers(1, 20),
    st.booleans(),
)
def test_every_request_is_answered_rightly_and_in_its_turn(
    requests, pages, max_num_seqs, max_num_batched_tokens, shares
):
    scheduler, device = Scheduler(BlockManager(pages, SIZE, shares), max_num_seqs, max_num_batched_tokens), Device()
    sequences = [Sequence(list(prompt), len(prompt) + count) for _, prompt, count, _ in requests]
    live, flying, turn = [], [], 0
    while live or turn <= 12:
        for sequence, (arrives, _, _, lasts) in zip(sequences, requests, strict=True):
            if turn == arrives:
                scheduler.add(sequence)
                live.append(sequence)
            if lasts is not None and turn == arrives + lasts and sequence in live:
                scheduler.remove(sequence)
                live.remove(sequence)
        oldest = live and live[0].length < live[0].limit and live[0]
        before = oldest and oldest.num_computed_tokens
        step = scheduler.schedule()
        assert not oldest or oldest.num_computed_tokens > before  # so none starves
        assert (
            sum(len(run.tokens) for run in step.chunks) <= max_num_batched_tokens and len(step.chunks) <= max_num_seqs
        )
        landed, flying = flying, list(zip(step.sampled, device.step(step.chunks), strict=True))
        for sequence, token in landed:
            if sequence in live:
                assert token == following(sequence.tokens)
                sequence.tokens.append(token)
                if len(sequence.tokens) == sequence.limit:
                    scheduler.remove(sequence)
                    live.remove(sequence)
        assert_accounted(scheduler)
        turn += 1
    assert scheduler.pages.free == pages and not scheduler.running and not scheduler.waiting


def test_a_prefix_is_reused_within_a_step_and_outlives_its_sequence():
    scheduler = Scheduler(BlockManager(6, SIZE), 4, 100)
    first, second, other, third = (Sequence([start, *range(8)], 20) for start in (0, 0, 1, 0))
    scheduler.add(first)
    scheduler.add(second)
    assert [(run.first, list(run.pages)) for run in scheduler.schedule().chunks] == [(0, [1, 2, 3]), (8, [1, 2, 4])]
    for leaving, arriving in (([first, second], other), ([other], third)):
        for sequence in leaving:
            scheduler.remove(sequence)
        scheduler.add(arriving)
        scheduler.schedule()
    assert (other.num_cached_tokens, third.num_cached_tokens) == (0, 8)
