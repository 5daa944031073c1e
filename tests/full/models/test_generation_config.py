"""A folder's generation config, end token and templates, through `LLM`."""

import queue
import re
import time

import pytest
import torch
from cases import language_models
from helpers.harness import CPU

import anychip
from anychip.cli import main

TOKENIZER = language_models.tokenizer()
TOKENIZER.chat_template = {"default": language_models.TEMPLATE, "tool_use": "{{ tools | tojson }}{{ messages }}"}
TOKENIZER.response_template = {"start_anchor": "assistant: ", "fields": {"thinking": {"open": "("}, "content": {}}}
PROMPT, ASK = [5, 6, 7], [{"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("lm"), language_models.build("llama", num_hidden_layers=1)
    model.generation_config.update(num_beams=2, suppress_tokens=[9])
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    anychip.compile(folder, targets=CPU).save(folder / "lm.anychip")
    return model, folder / "lm.anychip"


def opened(made, chat_template=None, **settings):
    override = {"num_beams": 1, **settings}
    return anychip.LLM(made[1], max_model_len=128, chat_template=chat_template, override_generation_config=override)


def test_settings_give_transformers_tokens(made):
    def theirs(prompt, **settings):
        ids, settings = torch.tensor([prompt]), {"num_beams": 1, "eos_token_id": 1, "pad_token_id": 0} | settings
        return made[0].generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()

    a, b, c, *_ = plain = theirs(PROMPT, max_new_tokens=12)
    liked = {"sequence_bias": [[[40], 50.0], [[41], 40.0]]}
    for prompt, settings in [
        (PROMPT, {"suppress_tokens": [a, c]}),
        (PROMPT, {"begin_suppress_tokens": [a, b]}),
        (PROMPT, {"bad_words_ids": [[a, b, c], [1]]}),
        (PROMPT, {"sequence_bias": [[[7, a, 40], 50.0], [[40, 41], 50.0], [[41], -1.0]]}),
        (PROMPT, {"sequence_bias": [[[*PROMPT, 40], 50.0], [[b], -50.0]]}),
        (PROMPT, {"no_repeat_ngram_size": 3, **liked}),
        (PROMPT, {"no_repeat_ngram_size": 1, **liked}),
        (PROMPT, {"eos_token_id": b, "min_new_tokens": 2}),
        (PROMPT, {"eos_token_id": b, "min_length": 5}),
        (PROMPT, {"forced_eos_token_id": 8, "forced_bos_token_id": 7}),
        (PROMPT, {"max_length": 9, "max_new_tokens": None}),
        ([5], {"forced_bos_token_id": 40, "begin_suppress_tokens": [40], **liked}),
    ]:
        settings = {"max_new_tokens": 12} | settings
        with opened(made, **settings) as llm:
            assert llm.generate(prompt)[0].token_ids == theirs(prompt, **settings) != plain, settings


def test_a_suppressed_token_is_never_drawn(made):
    with opened(made) as llm:
        for options in ({"temperature": 1e4}, {"temperature": 1e-4}, {"top_k": 299}, {"top_p": 0.9}):
            (answer,) = llm.generate(PROMPT, logit_bias={9: 100}, max_tokens=40, ignore_eos=True, seed=0, **options)
            assert len(answer.token_ids) == 40 and 9 not in answer.token_ids


def test_min_p_holds_beside_a_request_that_is_greedy(made):
    options, greedy = {"max_tokens": 12, "ignore_eos": True, "seed": 0, "logprobs": 1}, queue.SimpleQueue()
    with opened(made, min_p=1.0) as llm:
        llm.submit([([8, 7], options | {"max_tokens": 40}, greedy.put)])
        (drawn,), (likeliest,) = (llm.generate(PROMPT, temperature=heat, **options) for heat in (5, 0))
        assert drawn.token_ids == likeliest.token_ids
        assert [each.logprob for each in drawn.logprobs] == pytest.approx(
            [each.logprob for each in likeliest.logprobs], abs=1e-4
        )
        assert [greedy.get().token_ids[0] for _ in range(12)] == llm.generate([8, 7], **options)[0].token_ids


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_beams": 5, "length_penalty": 2.0, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "early_stopping": True, "min_new_tokens": 4, "repetition_penalty": 1.3},
        {"num_beams": 3, "early_stopping": "never", "length_penalty": 0.5, "forced_eos_token_id": 1},
        {
            "num_beams": 4,
            "length_penalty": -1.0,
            "renormalize_logits": True,
            "bad_words_ids": [[n] for n in range(99, 200)],
        },
    ],
)
def test_beams_give_transformers_tokens(made, settings):
    settings = {"num_beams": 2, "max_new_tokens": 30, "eos_token_id": list(range(1, 8))} | settings
    prompts = [[n, *range(20, 20 + 3 * n)] for n in range(1, 9)]
    expected = [made[0].generate(torch.tensor([x]), pad_token_id=0, **settings)[0, len(x) :].tolist() for x in prompts]
    for options in ({}, {"enable_prefix_caching": False, "max_num_seqs": 1}):
        with anychip.LLM(made[1], max_model_len=128, override_generation_config=settings, **options) as llm:
            answers = llm.generate(prompts, logprobs=1)
            assert [answer.token_ids for answer in answers] == expected
            assert llm.stats().free_pages == llm.stats().pages
    for answer in answers:
        shown = answer.token_ids[: -1 if answer.finish_reason == "stop" else None]
        assert answer.text == TOKENIZER.decode(shown, skip_special_tokens=True)
        assert [each.token_id for each in answer.logprobs] == answer.token_ids


def test_what_a_search_cannot_do_is_refused_and_one_can_be_cancelled(made, capsys):
    with anychip.LLM(made[1], max_model_len=128) as llm:
        for options, words in [({"temperature": 1}, "cannot sample"), ({"stop": "a"}, "cannot stop")]:
            with pytest.raises(anychip.InputError, match=f"2 beams {words}"):
                llm.generate(PROMPT, **options)
        cancel, before = llm.submit([(PROMPT, {"ignore_eos": True}, print)]), llm.stats().steps
        while llm.stats().steps < before + 5:
            time.sleep(0)
        cancel()
        llm.generate(PROMPT, max_tokens=2)
        assert llm.stats().free_pages == llm.stats().pages
    assert main(["generate", str(made[1]), "Why?", "--max-tokens", "3"]) == 0


def test_the_command_stops_at_the_models_own_length(made, capsys):
    override = '{"num_beams": null, "max_new_tokens": 3, "min_new_tokens": 3}'
    assert main(["generate", str(made[1]), "Why?", "--override-generation-config", override]) == 0
    assert re.search(r"\b3 tokens: the first", capsys.readouterr().err)


def test_special_tokens_end_an_answer(made):
    with opened(made) as llm:
        assert llm.generate(PROMPT, logit_bias={1: 100})[0].token_ids == [1], "the tokenizer's, which no config names"
        assert len(llm.generate(PROMPT, logit_bias={1: 100}, min_tokens=3)[0].token_ids) == 4
        (answer,) = llm.generate(PROMPT, logit_bias={0: 100}, stop="<s>")
        assert (answer.token_ids, answer.text, answer.finish_reason) == ([0], "", "stop")
        with pytest.raises(anychip.InputError, match="over 128 tokens"):
            llm.generate("word " * 10**5)


def test_named_templates_are_kept(made):
    tools = [{"name": "clock"}]
    for name, variables in [(None, {}), (None, {"tools": tools}), ("tool_use", {})]:
        expected = TOKENIZER.apply_chat_template(ASK, chat_template=name, add_generation_prompt=True, **variables)
        with opened(made, name) as llm:
            assert llm.chat_prompt(ASK, variables) == expected["input_ids"]


def test_the_response_template_is_kept(made):
    with opened(made) as llm:
        (answer,) = llm.chat([*ASK, {"role": "assistant", "content": "(so"}], continue_final_message=True, max_tokens=5)
    assert answer.reasoning_content and not answer.text


@pytest.mark.parametrize("source", ["", "{% for m in messages %}"])
def test_a_broken_template_is_refused_at_once(made, source):
    with pytest.raises(anychip.InputError, match="chat template"):
        opened(made, source)
