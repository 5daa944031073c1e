"""Generation with a KV cache in fp8. Loading checks the kernels against those for floats."""

import pytest
from cases import fp8_cache, language_models

import anychip


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_heads_like_those_of_llama_8b(dtype, device, built):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "initializer_range": 0.05}
    model = language_models.build("llama", **heads, max_position_embeddings=512)
    path = built(f"fp8_llama.{dtype}", lambda targets: anychip.compile(model, targets=targets, dtype=dtype), True)
    fp8_cache.assert_generates(path, device)
