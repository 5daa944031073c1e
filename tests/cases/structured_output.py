"""Structured output and the logprobs of prompts against transformers, on any device."""

import re
from itertools import cycle, islice

import numpy as np
import torch

import anychip
from cases import language_models, speculation

PROMPTS = [list(range(5, 45)), [7], [9, 8, 9, 8, 9, 8, 9], list(range(5, 25))]
TOKENIZER = language_models.tokenizer()
# Each place of the text has a class of its own, so a mask that came a step late would show at once.
CLASSES = list(islice(cycle(["[a-z]", "[a-z]", "[a-z ]", "[0-9]", "[A-F]", "[,.;]"]), 30))
REGEX = "".join(CLASSES)
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2}


def save(model, folder):
    for part in (model, TOKENIZER):
        part.save_pretrained(folder)
    return str(folder)


def greedy(model, prompt, count=31, **options):
    """What transformers generates when a plain search of the vocabulary says what `REGEX` allows."""
    texts = {token: TOKENIZER.decode([token]) for token in range(2, len(TOKENIZER))}

    def allowed(_, tokens):
        rest = CLASSES[len(TOKENIZER.decode(tokens[len(prompt) :])) :]
        return [n for n, text in texts.items() if re.fullmatch("".join(rest[: len(text)]) or "$^", text)] or [1]

    options |= {"prefix_allowed_tokens_fn": allowed, "eos_token_id": 1, "pad_token_id": 1}
    return [token for token in language_models.greedy(model, prompt, count, **options) if token != 1]


def assert_follows_its_grammar(model, source, device):
    """Beside requests without one, with penalties that are a token behind, and preempted."""
    expected = [greedy(model, prompt, repetition_penalty=1.3) for prompt in PROMPTS]
    free = language_models.greedy(model, PROMPTS[2], 40, repetition_penalty=1.3)
    options = {"max_tokens": 40, "temperature": 0, "repetition_penalty": 1.3}
    with anychip.LLM(source, device, max_model_len=96, max_num_batched_tokens=24) as llm:
        beside = llm.stream(PROMPTS[2], **options)
        first, answers = next(beside), llm.generate(PROMPTS, regex=REGEX, **options)
        assert [(each.token_ids, each.finish_reason) for each in answers] == [(each, "stop") for each in expected]
        assert [token for piece in (first, *beside) for token in piece.token_ids] == free
        drawn = llm.generate(PROMPTS * 3, regex=REGEX, temperature=2, top_k=9, top_p=0.9, logit_bias={5: 100})
        assert all(re.fullmatch(REGEX, each.text) for each in drawn) and len({each.text for each in drawn}) == 12
        room = llm.sequence_bytes + llm.page_bytes
    with anychip.LLM(source, device, max_model_len=96, kv_cache_bytes=room) as llm:
        assert [each.token_ids for each in llm.generate(PROMPTS, regex=REGEX, **options)] == expected
        assert llm.stats().preemptions


def assert_drafts_change_nothing(source, device):
    options = {"regex": REGEX + "[ -~]{0,9}", "temperature": 0.9, "ignore_eos": False, **PENALTIES}
    speculation.assert_unchanged(source, device, PROMPTS, **options)


@torch.no_grad()
def assert_scores(model, prompts, answers, top, tolerance=1e-4):
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = model(torch.tensor([prompt])).logits[0, :-1].float().log_softmax(-1)
        first, *others = answer.prompt_logprobs
        assert first is None and [each.token_id for each in others] == prompt[1:]
        assert np.allclose([each.logprob for each in others], expected[range(len(others)), prompt[1:]], atol=tolerance)
        for ours, row in zip(others, expected, strict=True):
            assert np.allclose(list(ours.top.values()), row.topk(top).values, atol=tolerance)
            assert np.allclose(list(ours.top.values()), row[list(ours.top)], atol=tolerance)


def assert_scores_prompts(model, source, device, tolerance=1e-4):
    """In chunks, with their prefixes in the cache, and preempted. The answers are those that they would be anyway."""
    options = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
    with anychip.LLM(source, device, max_model_len=96, max_num_batched_tokens=24) as llm:
        expected = [each.token_ids for each in llm.generate(PROMPTS, **options)]
        answers = llm.generate(PROMPTS, prompt_logprobs=3, **options)
        assert_scores(model, PROMPTS, answers, 3, tolerance)
        assert [each.token_ids for each in answers] == expected
        room = llm.sequence_bytes + llm.page_bytes
    with anychip.LLM(source, device, max_model_len=96, kv_cache_bytes=room, max_num_batched_tokens=5) as llm:
        answers = llm.generate(PROMPTS[::-1], prompt_logprobs=0, **options)[::-1]
        assert_scores(model, PROMPTS, answers, 0, tolerance)
        assert [each.token_ids for each in answers] == expected and llm.stats().preemptions
