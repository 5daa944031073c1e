"""A lone sequence has its own kernel for linear layers on Hopper. It agrees with the kernels of a batch."""

import pytest
from cases import language_models

import anychip

pytestmark = pytest.mark.backends("cuda")

CASES = [("llama", "bf16", "int4"), ("llama", "bf16", "fp8"), ("gemma3", "f16", None), ("gpt2", "f16", "w8a8")]


@pytest.mark.parametrize(("name", "dtype", "scheme"), CASES)
def test_alone_and_in_a_batch(name, dtype, scheme, device, built):
    model = language_models.build(name, hidden_size=256, initializer_range=0.03)

    def build(targets):
        return anychip.compile(model, targets=targets, dtype=dtype, quantize=scheme, strict=True)

    with anychip.LLM(built(f"one.{name}.{scheme}", build, True), device, max_model_len=64, check=False) as llm:
        prompts, options = [[token] for token in range(5, 13)], {"max_tokens": 1, "temperature": 0, "logprobs": 20}
        for prompt, batched in zip(prompts, llm.generate(prompts, **options), strict=True):
            alone, together = llm.generate(prompt, **options)[0].logprobs[0].top, batched.logprobs[0].top
            shared, spread = alone.keys() & together.keys(), max(together.values()) - min(together.values())
            assert len(shared) >= 15
            assert max(abs(alone[token] - together[token]) for token in shared) < 0.2 * spread
