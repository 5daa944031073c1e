"""The logprobs of a prompt's own tokens."""

import pytest
from cases import format1, speculation, structured_output
from cases.structured_output import PROMPTS, assert_scores

import anychip
from anychip.generation import Completion
from anychip.runtime.stepper import Stepper


def test_they_are_transformers(chat_model):
    structured_output.assert_scores_prompts(*chat_model, "cpu")


def test_a_prompt_that_is_only_scored_may_fill_the_context_and_takes_few_rows_at_a_time(chat_model, monkeypatch):
    prompts, rows, start = [[n * step % 300 for n in range(600)] for step in (7, 11)], [], Stepper.start
    with anychip.LLM(chat_model[1], max_model_len=600, max_num_batched_tokens=2000) as llm:
        monkeypatch.setattr(Stepper, "start", lambda self, batch: rows.append(len(batch.rows)) or start(self, batch))
        answers = llm.generate(prompts, prompt_logprobs=1, max_tokens=0)
        assert llm.stats().free_pages == llm.stats().pages
        with pytest.raises(anychip.InputError, match="maximum context length"):
            llm.generate(prompts, prompt_logprobs=1, max_tokens=1)
    assert_scores(chat_model[0], prompts, answers, 1, 1e-3)
    assert {(each.text, len(each.token_ids), each.finish_reason) for each in answers} == {("", 0, "length")}
    assert sum(rows) == 1200 and max(rows) <= 258


def test_no_option_of_the_answer_changes_them(chat_model):
    ways = [{"num_beams": 3}, {"num_beams": 3, "max_tokens": 0}, {"regex": "[a-c]+"}]
    ways += [{"temperature": 3, "top_k": 2, "logit_bias": {9: -100}, "repetition_penalty": 2}]
    with speculation.always_drafting(), anychip.LLM(chat_model[1], speculative="ngram", max_model_len=99) as llm:
        for options in ways:
            answers = llm.generate(PROMPTS, **{"prompt_logprobs": 2, "max_tokens": 9} | options)
            assert_scores(chat_model[0], PROMPTS, answers, 2)
        pieces = list(llm.stream(PROMPTS[0], prompt_logprobs=2, max_tokens=3))
        assert llm.generate(PROMPTS[0], max_tokens=1)[0].prompt_logprobs is None
    assert [piece.prompt_logprobs is None for piece in pieces] == [False, True, True]
    assert_scores(chat_model[0], PROMPTS[:1], [Completion.joined(pieces)], 2)


def test_a_file_of_format_1_scores_its_answer_as_it_generated_it():
    with anychip.LLM(format1.path("chat")) as llm:
        (answer,) = llm.generate([5, 6], max_tokens=9, logprobs=0)
        (scored,) = llm.generate([5, 6, *answer.token_ids], max_tokens=0, prompt_logprobs=0)
    expected = [each.logprob for each in answer.logprobs]
    assert [each.logprob for each in scored.prompt_logprobs[2:]] == pytest.approx(expected, abs=1e-4)
