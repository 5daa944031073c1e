"""Speculation with drafts of which some are wrong, whatever the model and however quick the machine."""

from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import anychip
from anychip.generation.speculation import loading, step_times
from anychip.generation.speculation.draft_model import DraftModel
from anychip.generation.speculation.ngram import NgramProposer
from anychip.generation.speculation.speculator import Speculator


@contextmanager
def always_drafting():
    """Steps are still measured, but a model of their time that is flat makes every draft worth its cost."""
    measure = step_times.measure

    def flat(*given):
        assert measure(*given)(1) > 0
        return step_times.StepTimes([1.0] * 5000, 0.0)

    with (
        patch.object(step_times, "measure", flat),
        patch.object(DraftModel, "seconds", lambda *_: 0),
        patch.object(DraftModel, "seconds_to_join", lambda *_: 0),
        patch.object(Speculator, "is_keen", lambda *_: True),
    ):
        yield


def knowing(answers):
    """In place of n-grams, the answer that begins as the request's does. Every seventh draft is wrong."""

    class Oracle(NgramProposer):
        turns = count()

        def chances(self, request, most):
            return [0.99] * most

        def propose(self, counts):
            for request, most in counts.items():
                made = request.tokens[request.prompt :]
                rest = next((each[len(made) :] for each in answers if each[: len(made)] == made), [])
                request.drafts = [token ^ (next(self.turns) % 7 == 6) for token in rest[:most]]

    return patch.object(loading, "NgramProposer", Oracle)


def erring():
    """Every fifth token of a draft model is random."""
    turns, right = count(), DraftModel._sampling_row

    def row(self, shadow):
        return right(self, shadow)._replace(**{} if (turn := next(turns)) % 5 else {"temperature": 1e3, "key": turn})

    return patch.object(DraftModel, "_sampling_row", row)


def assert_unchanged(source, device, prompts, drafts_itself=True, loading=None, **options):
    """Speculation changes no token: in a batch, from its own prefixes, and preempted."""

    def tokens(llm, given=prompts):
        return [answer.token_ids for answer in llm.generate(given, **options)]

    options = {"max_tokens": 36, "seed": 1, "ignore_eos": True} | options
    loading = {"max_model_len": 128, "max_num_seqs": 8} | (loading or {})
    with anychip.LLM(source, device, **loading) as llm:
        expected, tight = tokens(llm), {"kv_cache_bytes": llm.sequence_bytes + llm.page_bytes}
        longer = [each + made[:-2] for each, made in zip(prompts, expected, strict=True) if isinstance(each, list)]
        longer = longer if not llm.max_encoder_len else []
        further = tokens(llm, longer) if longer else []
    ways = [("ngram", {}), ("ngram", tight), *[(source, {})] * drafts_itself]
    ways += [(source, {"kv_cache_bytes": 2 * tight["kv_cache_bytes"]})] * drafts_itself
    for way, more in ways:
        with (
            always_drafting(),
            knowing(expected),
            erring(),
            anychip.LLM(source, device, speculative=way, num_speculative_tokens=6, **loading | more) as llm,
        ):
            assert tokens(llm) == expected, (way, more)
            stats = llm.stats()
            assert more or stats.draft_tokens > stats.accepted_tokens > sum(map(len, expected)) / 3, (way, stats)
            assert not longer or tokens(llm, longer) == further, (way, more)
            assert llm.stats().free_pages == stats.pages
