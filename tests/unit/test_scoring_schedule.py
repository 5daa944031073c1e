"""The rows that a scheduler plans for the logprobs of prompts."""

import random

import pytest

from anychip.core.paging import MAX_ROWS, CacheGroup
from anychip.generation.kv_cache import KVCacheManager
from anychip.generation.scheduler import Scheduler
from anychip.generation.sequence import Sequence


def prompt(length, answer, scored=True):
    """All have the same tokens, and so could share their pages."""
    return Sequence(list(range(length)), length + answer, prompt=length, unscored=range((length - 1) * scored))


@pytest.mark.parametrize("other", [[], [CacheGroup("sliding", (1,), 9)], [CacheGroup("recurrent", (1,))]], ids=len)
def test_each_token_is_scored_once_by_its_own_row_in_spite_of_the_cache_and_of_preemption(other):
    draw, groups = random.Random(0), [CacheGroup("full", (0,)), *other]
    scheduler = Scheduler(KVCacheManager(groups, [16] * len(groups), 4), 8, 11, max_scored=3)
    scored = {prompt(draw.randint(1, 30), draw.randint(1, 30), n % 3 > 0): [] for n in range(60)}
    wanted, interrupted = {sequence: list(sequence.unscored) for sequence in scored}, 0
    for sequence in scored:
        scheduler.add(sequence)
    while scheduler.running or scheduler.waiting:
        step = scheduler.schedule()
        ends = [(chunk.first + len(chunk.tokens), chunk.wanted) for chunk in step.chunks]
        by_row = [position for end, count in ends for position in range(end - count, end)]
        assert len(by_row) == step.rows <= len(step.sampled) + 3
        for sequence, positions, row in step.scored:
            assert by_row[row : row + len(positions)] == list(positions)
            scored[sequence] += positions
        for sequence in step.sampled:
            assert by_row[sequence.row] == len(sequence.tokens) - 1
            sequence.tokens.append(draw.randrange(99))
            if len(sequence.tokens) == sequence.limit:
                scheduler.remove(sequence)
        interrupted += any(each.unscored and each.unscored.start for each in scheduler.waiting)
    assert scored == wanted and interrupted


def test_a_step_has_no_more_rows_than_a_device_keeps():
    cache = KVCacheManager([CacheGroup("full", (0,))], [2 * MAX_ROWS], 4)
    scheduler = Scheduler(cache, MAX_ROWS, 4 * MAX_ROWS, max_scored=256)
    for sequence in [prompt(200, 1), *(prompt(1, 1) for _ in range(MAX_ROWS))]:
        scheduler.add(sequence)
    assert scheduler.schedule().rows == MAX_ROWS
