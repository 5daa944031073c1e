"""`anychip.LLM` and `anychip generate`."""

import copy
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
from cases import language_models
from cases.language_models import greedy
from helpers.harness import CPU

import anychip
from anychip import models
from anychip.cli import main
from anychip.core.methods import Example
from anychip.core.records import replace
from anychip.models.huggingface import causal_lm
from anychip.runtime import stepper

TEXTS = ["the sky is", "once upon a time, 空は", "die Straße"]
TOKENIZER = language_models.tokenizer()


@pytest.fixture(scope="module")
def llm(chat_model):
    with anychip.LLM(chat_model[1], max_model_len=600) as made:
        yield made


def test_text_tokens_and_logprobs_are_transformers(chat_model, llm):
    model = chat_model[0]
    for text, answer in zip(TEXTS, llm.generate(TEXTS, max_tokens=30, logprobs=3), strict=True):
        prompt = TOKENIZER.encode(text)
        assert answer.token_ids == greedy(model, prompt, 30) and answer.prompt_tokens == len(prompt)
        assert answer.text == TOKENIZER.decode(answer.token_ids, skip_special_tokens=True)
        assert answer.finish_reason == ("stop" if answer.token_ids[-1] == 1 else "length")
        logprobs = model(torch.tensor([prompt + answer.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        for ours, values, tokens in zip(answer.logprobs, *logprobs.detach().topk(3), strict=True):
            assert list(ours.top) == tokens.tolist() and ours.top[ours.token_id] == ours.logprob
            assert np.allclose(list(ours.top.values()), values, atol=1e-4)


def test_penalties_see_every_earlier_token(chat_model, llm):
    (answer,) = llm.generate(prompt := [5, 6, 7], max_tokens=60, repetition_penalty=1.4)
    assert (
        answer.token_ids
        == greedy(chat_model[0], prompt, 60, repetition_penalty=1.4)
        != greedy(chat_model[0], prompt, 60)
    )
    (answer,) = llm.generate(prompt, max_tokens=3, logit_bias={9: 100, 8: 100}, frequency_penalty=2)
    assert {*answer.token_ids} <= {8, 9}


def test_a_seed_gives_one_answer_in_any_company(llm):
    def drawn(seed, prompts=TEXTS[0]):
        return llm.generate(prompts, max_tokens=20, seed=seed, top_p=0.95, ignore_eos=True)[0].token_ids

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(drawn, range(8), [TEXTS] * 8))
    assert together == [drawn(seed) for seed in range(8)] and len({*map(tuple, together)}) == 8
    assert llm.generate(TEXTS[0], max_tokens=20, temperature=1) != llm.generate(TEXTS[0], max_tokens=20, temperature=1)


def test_what_ends_an_answer(llm):
    (whole,) = llm.generate(TEXTS[0], ignore_eos=True)
    assert whole.prompt_tokens + len(whole.token_ids) == 600 and whole.finish_reason == "length"
    stop = next(pair for n in range(9, 500) if (pair := whole.text[n : n + 2]).isalpha())
    (cut,) = llm.generate(TEXTS[0], ignore_eos=True, stop=["never", stop])
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    (cut,) = llm.generate(TEXTS[0], ignore_eos=True, stop_token_ids=[last := whole.token_ids[9]])
    assert cut.token_ids == whole.token_ids[: whole.token_ids.index(last) + 1]
    (ended,) = llm.generate(TEXTS[0], logit_bias={1: 100})
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("", [1], "stop")


def test_chat_uses_the_template(chat_model, llm):
    talk = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}]
    prompt = TOKENIZER.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
    assert [each.token_ids for each in llm.chat([talk, talk], max_tokens=9)] == [greedy(chat_model[0], prompt, 9)] * 2
    with pytest.raises(anychip.InputError, match="No tools here"):
        llm.chat([{"role": "tool", "content": ""}])


def test_closing_a_stream_frees_its_pages(chat_model):
    before = set(threading.enumerate())
    with anychip.LLM(chat_model[1]) as llm:
        pieces = llm.stream(TEXTS[0], ignore_eos=True)
        assert [next(pieces).token_ids[0] for _ in range(5)] == llm.generate(TEXTS[0], max_tokens=5)[0].token_ids
        assert llm.stats().running == 1
        pieces.close()
        llm.generate([5], max_tokens=2)
        assert llm.stats().running == 0 and llm.stats().free_pages == llm.stats().pages
        next(unfinished := llm.stream(TEXTS[0], ignore_eos=True))
    with pytest.raises(anychip.AnychipError, match="closed"):
        list(unfinished)
    for thread in set(threading.enumerate()) - before:
        if thread.name == "anychip-engine":
            thread.join(5)
            assert not thread.is_alive()


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("", {}, "empty"),
        ([5] * 600, {}, "600 tokens"),
        ([300], {}, "from 0 to 299"),
        ([[5], [-1]], {}, "from 0 to 299"),
        ([5, 1.5], {}, "whole number"),
        (None, {}, "list of token ids"),
        ("\ud800", {}, "Unicode"),
        ("a", {"temperature": float("nan")}, "temperature must"),
        ("a", {"max_tokens": -1}, "at least 0"),
        ("a", {"logit_bias": {300: 1}}, "logit_bias"),
        ("a", {"stop": [3]}, "strings"),
        ("a", {"max_new_tokens": 3}, "no option 'max_new_tokens'"),
    ],
)
def test_bad_requests(llm, prompt, options, words):
    steps = llm.stats().steps
    with pytest.raises(anychip.InputError, match=words):
        llm.generate(prompt, **options)
    assert llm.stats().steps == steps


@pytest.mark.parametrize(
    ("options", "words"),
    [({"max_model_len": 10**6}, "positions"), ({"max_model_len": 99, "kv_cache_bytes": 10**4}, "Raise kv_cache_bytes")],
)
def test_bad_sizes(chat_model, options, words):
    with pytest.raises(anychip.InputError, match=words):
        anychip.LLM(chat_model[1], **options)


def test_a_failed_step_fails_its_requests_and_no_later_ones(llm, monkeypatch):
    expected = llm.generate(TEXTS[2] * 9, max_tokens=5)[0].token_ids
    with monkeypatch.context() as patch, pytest.raises(anychip.DeviceError, match="free memory"):
        patch.setattr(stepper.Stepper, "_invoke", lambda *_: (_ for _ in ()).throw(RuntimeError("RESOURCE_EXHAUSTED")))
        llm.generate([TEXTS[2] * 9, TEXTS[1] * 9], max_tokens=5)
    answers = llm.generate([TEXTS[2] * 9, TEXTS[1] * 9], max_tokens=5)
    assert answers[0].token_ids == expected and answers[1].cached_tokens == 0


def test_other_weights_and_logits_that_are_not_finite(chat_model):
    other = copy.deepcopy(chat_model[0])
    other.lm_head.weight.data.normal_()
    other.model.embed_tokens.weight.data[7] = torch.nan
    bare = anychip.Artifact.open(chat_model[1]).without_weights()
    with anychip.LLM(bare, weights=other.state_dict(), max_model_len=64) as llm:
        with pytest.raises(anychip.DeviceError, match="not finite"):
            llm.generate([7] * 40, max_tokens=4, temperature=1, top_k=5, top_p=0.5)
        assert llm.generate([5, 6], max_tokens=6)[0].token_ids == greedy(other, [5, 6], 6)


def test_a_device_whose_steps_are_wrong_is_refused(chat_model, monkeypatch):
    artifact = anychip.Artifact.open(chat_model[1])
    step = artifact.step()
    unchecked = artifact.with_entry(replace(step, modules=tuple(replace(each, checked_on=()) for each in step.modules)))
    start = stepper.Stepper.start
    with monkeypatch.context() as patch, pytest.raises(anychip.MismatchError, match="in steps, the logits"):
        patch.setattr(stepper.Stepper, "start", lambda self, batch: start(self, batch._replace(table=batch.table * 0)))
        anychip.LLM(unchecked)
    assert anychip.LLM(unchecked).status == "checked against PyTorch's reference"


SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
MAMBA = SMALL | {"num_key_value_heads": 2, "intermediate_size": 8, "num_experts": 1, "max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: hf.T5Model(hf.T5Config(d_ff=8, **SMALL)), "not a language model"),
        (lambda: hf.BertModel(hf.BertConfig(**SMALL)), "not a causal language model"),
        (lambda: hf.BloomForCausalLM(hf.BloomConfig(**SMALL)), "attention interface"),
        (
            lambda: hf.JambaForCausalLM(hf.JambaConfig(attn_layer_period=2, attn_layer_offset=1, **MAMBA)),
            "recurrent|mamba",
        ),
    ],
)
def test_a_model_that_cannot_be_paged_says_why(make, words):
    subject = models.resolve(make())[0]
    with pytest.raises(anychip.CompileError, match=words):
        if reason := causal_lm.refusal(subject):
            raise anychip.CompileError(reason)
        causal_lm.as_step(subject, None, None)


def test_an_example_that_cannot_check_the_steps_says_so():
    ids = torch.ones(2, 8, dtype=torch.long)
    for mask in (ids.triu(2), torch.ones(2, 1, 8, 8, dtype=torch.bool)):
        example = {"input_ids": ids, "attention_mask": mask}
        subject = models.resolve(language_models.build("gpt2"), {"forward": Example(None, example, {})})[0]
        assert "without example inputs" in causal_lm.refusal(subject)


def test_a_program_ends_though_it_has_left_a_stream_open(chat_model):
    script = "import anychip, sys; llm = anychip.LLM(sys.argv[1]); next(stream := llm.stream('a', ignore_eos=True)); "
    script += "import atexit; atexit.register(lambda: print(llm.stats().steps))"
    assert int(subprocess.check_output([sys.executable, "-c", script, chat_model[1]])) < 60000


def test_the_command_needs_neither_torch_nor_a_compiler(chat_model, llm):
    script = "import sys; from anychip.cli import main; main(sys.argv[1:]); "
    script += "assert not {'torch', 'transformers', 'iree.compiler', 'triton'} & {*sys.modules}"
    command = [sys.executable, "-c", script, "generate", chat_model[1], "Why?", "--max-tokens", "12"]
    shown = [subprocess.check_output([*command, *more]).decode() for more in ([], ["--raw"])]
    answers = llm.chat([{"role": "user", "content": "Why?"}], max_tokens=12) + llm.generate("Why?", max_tokens=12)
    assert shown == [answer.text + "\n" for answer in answers]
    narrow = subprocess.check_output([*command, "--raw"], env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert narrow == shown[1].encode("ascii", "backslashreplace") and not shown[1].isascii()


def test_inspect_shows_the_steps_kernels(chat_model, capsys):
    assert main(["inspect", str(chat_model[1])]) == 0
    steps = capsys.readouterr().out.partition("generation-step")[2].partition(f"{CPU}: agrees with PyTorch")[2]
    assert "vector.paged_attention" in steps and "vector.sampling" in steps


FORKING = """
import os, signal, sys
import anychip

llm = anychip.LLM(sys.argv[1], max_model_len=600, threads=2)
pieces = llm.stream([5, 6], max_tokens=500, ignore_eos=True)
next(pieces)
if not (child := os.fork()):
    signal.alarm(120)
    try:
        llm.generate([5, 6])
    except anychip.DeviceError as error:
        print(error)
    llm.close()
    print(anychip.LLM(sys.argv[1], max_model_len=600, threads=2).generate([5, 6], max_tokens=3)[0].token_ids)
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), len(list(pieces)))
"""


def test_a_forked_child_makes_its_own(chat_model):
    done = subprocess.run([sys.executable, "-c", FORKING, chat_model[1]], capture_output=True, text=True, timeout=300)
    refusal = "This LLM was made before the process forked. Make it after the fork."
    assert done.stdout.splitlines() == [refusal, str(greedy(chat_model[0], [5, 6], 3)), "7 499"], done.stderr
