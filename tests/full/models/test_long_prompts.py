"""What changes only late in a sequence, where the check of the steps does not reach."""

import pytest
import torch
import transformers as hf
from cases.language_models import SIZES
from helpers.harness import CPU

import anychip
from anychip import models
from anychip.frontend.capture import capture
from anychip.models.huggingface import attention_layers, causal_lm

ONE_LAYER, TWO_LAYERS = (SIZES | {"num_hidden_layers": count} for count in (1, 2))
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1}
LLAMA4 = {"head_dim": 16, "intermediate_size_mlp": 64, "moe_layers": [], "no_rope_layers": [1, 0]}


def test_a_window_that_the_mask_does_not_have_is_not_applied():
    model = hf.OlmoeForCausalLM(hf.OlmoeConfig(**ONE_LAYER, **EXPERTS, sliding_window=90)).eval()
    prompt = torch.randint(300, (200,)).tolist()
    with anychip.LLM(anychip.compile(model, targets=CPU)) as llm:
        (answer,) = llm.generate(prompt, max_tokens=4, logprobs=0)
    rows = model(torch.tensor([prompt + answer.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    expected = rows[range(4), answer.token_ids].tolist()
    assert [each.logprob for each in answer.logprobs] == pytest.approx(expected, abs=1e-4)


def test_each_layer_has_the_window_of_its_mask():
    kinds = ["full_attention", "sliding_attention"]
    model = hf.Qwen2ForCausalLM(hf.Qwen2Config(**SIZES, use_sliding_window=True, sliding_window=200, layer_types=kinds))
    model.model.layers[0].self_attn.sliding_window, model.model.layers[1].self_attn.sliding_window = 100, None
    assert [cache.window for cache in attention_layers.survey(model, 256, None).caches] == [0, 200]


def llama(hook):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**ONE_LAYER))
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: hook(y))
    return model


def in_chunks(monkeypatch):
    chunks = hf.masking_utils.and_masks(hf.masking_utils.causal_mask_function, lambda b, h, q, k: q // 99 == k // 99)
    monkeypatch.setattr(hf.masking_utils, "causal_mask_function", chunks)
    return llama(lambda y: y)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda _: hf.Llama4ForCausalLM(hf.Llama4TextConfig(**TWO_LAYERS, **LLAMA4)), "numbers its tokens itself"),
        (lambda _: llama(lambda y: y * (torch.arange(y.shape[1]) < 150)[:, None]), "numbers its tokens itself"),
        (in_chunks, "neither causal nor a sliding window"),
    ],
)
def test_what_a_step_cannot_follow_is_refused(make, words, monkeypatch):
    with pytest.raises(anychip.CompileError, match=words):
        causal_lm.as_step(models.resolve(make(monkeypatch))[0], None, None)


def test_code_that_branches_on_the_length_is_refused():
    subject = models.resolve(llama(lambda y: y * 2 if y.shape[1] > 150 else y))[0]
    with pytest.raises(anychip.CompileError, match="depends on the length"):
        causal_lm.check_sizes(capture(causal_lm.as_step(subject, None, None)[0], None).program.signature, 256)
