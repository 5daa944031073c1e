"""LoRA adapters in one batch give peft's tokens. In 16 bits and over codes, they are as near as the base model is."""

import pytest
from cases import adapters, language_models

import anychip


def test_a_mixed_batch(device, built, tmp_path):
    model = adapters.llama()
    path = built("adapters", lambda targets: anychip.compile(model, targets=targets, max_lora_rank=adapters.MAX_RANK))
    folders, models = adapters.made(model, tmp_path, adapters.PROJECTIONS)
    with anychip.LLM(path, device, model.state_dict(), max_model_len=64, lora_modules=folders) as llm:
        assert llm.status != "unchecked"
        assert [adapters.assert_as_peft(llm, models)[0].cached_tokens for _ in range(2)] == [0, 32]


@pytest.mark.parametrize(("dtype", "scheme"), [("bf16", None), ("f16", "int8")])
def test_in_16_bits(dtype, scheme, device, built, tmp_path):
    model = language_models.build("llama", vocab_size=300, intermediate_size=1024, initializer_range=0.05)
    options = {"dtype": dtype, "quantize": scheme, "max_lora_rank": adapters.MAX_RANK}
    path = built(f"adapters.{dtype}", lambda targets: anychip.compile(model, targets=targets, **options))
    folders, models = adapters.made(model, tmp_path, adapters.PROJECTIONS)
    with anychip.LLM(path, device, model.state_dict(), max_model_len=64, lora_modules=folders) as llm:
        adapters.assert_as_near_as_the_base(llm, models)
