"""Speculation and penalties change no token where steps are queued ahead of the host."""

import pytest
from cases import hybrid_models, language_models, speculation

import anychip

PROMPTS = [list(range(5, 45)), [7], list(range(5, 20))]
MODELS = {
    "llama": lambda: language_models.build("llama", vocab_size=40_001),  # whose rows a cluster samples
    "qwen3.5": lambda: hybrid_models.build("qwen3.5"),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.patience(2)
def test_the_tokens_are_the_same(name, device, built):
    model = MODELS[name]()
    path = built(f"speculation.{name}", lambda targets: anychip.compile(model, targets=targets, strict=True), True)
    options = {"temperature": 0.8, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "frequency_penalty": 0.3}
    speculation.assert_unchanged(path, device, PROMPTS, **options)
