"""What is drafted, and how much, under a given model of a step's time."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from anychip.generation.speculation.ngram import Lookup, NgramProposer
from anychip.generation.speculation.speculator import Speculator
from anychip.generation.speculation.step_times import StepTimes

# Up to 8 tokens cost a little more than one, and then each costs its share.
TIMES = StepTimes([0.01 + 0.0003 * n for n in range(9)] + [0.0124 * n / 8 for n in range(9, 33)], 0.0)
TEXT = list(range(100, 200))


@dataclass(eq=False)
class Decoding:
    tokens: list
    limit: int = 10_000
    drafts: list = field(default_factory=list)
    ended = reads_logits = False

    @property
    def num_computed_tokens(self):
        return len(self.tokens) - 1


def drafts(*requests, times=TIMES, rows=512):
    Speculator(NgramProposer(), times, 15, rows, False).draft(requests)
    return [each.drafts for each in requests]


def test_a_lookup_finds_the_latest_of_the_longest_matches():
    tokens = np.random.default_rng(0).choice([1, 2, 0xD800, 200_000], 300).tolist()
    for end in range(1, len(tokens)):
        (lookup := Lookup()).follow(text := tokens[:end])
        matches = [(n, at) for at in range(1, end) for n in range(1, min(at, 20) + 1) if text[at - n : at] == text[-n:]]
        assert (lookup.length, lookup.source) == max(matches, default=(0, 0))


def test_a_longer_match_gets_more_drafts():
    (none,), (few,), (many,) = (drafts(Decoding([*TEXT, 7, *TEXT[:n]])) for n in (0, 1, 30))
    assert not none and few == TEXT[1:2] and many == TEXT[30:37]


def test_drafts_go_round_a_short_loop_and_stop_before_the_limit():
    assert drafts(Decoding([1, 2, 3] * 20)) == [[1, 2, 3, 1, 2, 3, 1]]
    assert drafts(Decoding([1, 2, 3] * 20, limit=63)) == [[1, 2]]
    assert drafts(Decoding([1, 2, 3] * 20), rows=4) == [[1, 2, 3]]


@pytest.mark.parametrize(("sequences", "each"), [(1, 7), (2, 3), (4, 1), (8, 0), (200, 0)])
def test_load_leaves_less_room_for_drafts(sequences, each):
    assert {len(own) for own in drafts(*(Decoding(TEXT + TEXT[:30]) for _ in range(sequences)))} == {each}


def test_the_room_goes_to_the_likeliest_drafts():
    assert list(map(len, drafts(Decoding(TEXT + TEXT[:1]), Decoding(TEXT + TEXT[:30])))) == [0, 6]


def test_a_long_context_makes_drafts_dearer():
    assert drafts(Decoding(TEXT + TEXT[:1]), times=StepTimes(TIMES.by_tokens, 1e-4)) == [[]]


def test_a_sequence_whose_guesses_fail_gets_no_drafts():
    speculator, request, counts = Speculator(NgramProposer(), TIMES, 15, 512, False), Decoding([0]), []
    for n in range(1, 40):  # a 0 is always followed by something new
        request.tokens += [n, 0]
        request.drafts = []
        speculator.draft([request])
        counts.append(len(request.drafts))
    assert counts[0] == 1 and not any(counts[20:])
