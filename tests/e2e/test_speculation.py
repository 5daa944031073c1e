"""Speculative decoding changes no token."""

import re
import zlib

import pytest
from cases import speculation
from tokenizers import Tokenizer, models

import anychip
from anychip.artifact.artifact import TOKENIZER
from anychip.artifact.storage.container import Section
from anychip.cli import main
from anychip.core.records import replace

PROMPTS = [list(range(5, 45)), [7], [9, 8, 9, 8, 9, 8, 9], list(range(5, 25))]
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1.2, "top_p": 0.9, "top_k": 40, "min_p": 0.02},
        {"temperature": 0.7, "min_tokens": 20, "stop_token_ids": [3], "logit_bias": {3: 100}, **PENALTIES},
    ],
)
def test_the_tokens_are_the_same(chat_model, options):
    speculation.assert_unchanged(chat_model[1], "cpu", PROMPTS, **options)


def test_rules_that_read_tokens_see_the_drafts(chat_model):
    loading = {"override_generation_config": {"no_repeat_ngram_size": 2, "forced_eos_token_id": 1}}
    speculation.assert_unchanged(chat_model[1], "cpu", PROMPTS, loading=loading, logit_bias={8: 9, 9: 9, 10: 9})


def test_ngrams_stream_a_piece_for_each_token_and_stop_among_drafts(chat_model):
    options = {"max_tokens": 60, "logit_bias": {70: 100, 71: 100}, "logprobs": 2, "frequency_penalty": 2}
    with anychip.LLM(chat_model[1]) as llm:
        (whole,) = llm.generate(PROMPTS[2], **options)
        (stopped,) = llm.generate(PROMPTS[2], stop=whole.text[:45], **options)
    with speculation.always_drafting(), anychip.LLM(chat_model[1], speculative="ngram") as llm:
        pieces = list(llm.stream(PROMPTS[2], **options))
        assert [piece.token_ids for piece in pieces] == [[token] for token in whole.token_ids]
        logprobs = [piece.logprobs[0].logprob for piece in pieces]
        assert logprobs == pytest.approx([each.logprob for each in whole.logprobs], abs=1e-4)
        assert llm.stats().accepted_tokens > 10
        assert llm.generate(PROMPTS[2], stop=whole.text[:45], **options)[0].token_ids == stopped.token_ids


def test_beams_go_beside_speculation(chat_model):
    with anychip.LLM(chat_model[1]) as llm:
        expected = llm.generate(PROMPTS, max_tokens=9, num_beams=3)
    with speculation.always_drafting(), anychip.LLM(chat_model[1], speculative=chat_model[1]) as llm:
        assert llm.generate(PROMPTS, max_tokens=9, num_beams=3) == expected


def test_the_command_line_speculates(chat_model, capsys):
    command = ["generate", str(chat_model[1]), "the sky the sky the", "--max-tokens", "20"]
    assert main(command) == 0
    plain = capsys.readouterr().out
    for way in ("ngram", str(chat_model[1])):
        assert main([*command, "--speculative", way, "--num-speculative-tokens", "3"]) == 0
        assert capsys.readouterr().out == plain


def test_the_bytes_that_an_error_asks_for_count_the_draft_models(chat_model):
    options = {"speculative": chat_model[1], "max_model_len": 100}
    with pytest.raises(anychip.InputError, match="cannot hold a sequence of 100") as refusal:
        anychip.LLM(chat_model[1], "cpu", kv_cache_bytes=1000, **options)
    needed = int(re.findall(r"takes (\d+) bytes", str(refusal.value))[0])
    anychip.LLM(chat_model[1], "cpu", kv_cache_bytes=needed, **options).close()


def test_bad_options_are_named(chat_model, tmp_path):
    artifact = anychip.Artifact.open(chat_model[1])
    artifact.save(tmp_path / "bare.anychip", weights=False)
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")).to_str()
    foreign = replace(artifact, sections={**artifact.sections, TOKENIZER: Section.of(zlib.compress(words.encode()))})
    for options, words in [
        ({"speculative": "ngrams"}, 'must be "ngram" or the file'),
        ({"speculative": True}, 'must be "ngram" or the file'),
        ({"speculative": "ngram", "num_speculative_tokens": 16}, "from 1 to 15"),
        ({"num_speculative_tokens": 3}, "needs speculative"),
        ({"speculative": tmp_path / "bare.anychip"}, "holds no weights"),
        ({"speculative": foreign}, "another tokenizer"),
    ]:
        with pytest.raises(anychip.InputError, match=words):
            anychip.LLM(artifact, **options)
