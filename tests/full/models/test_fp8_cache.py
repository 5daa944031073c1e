"""The check that comes before a KV cache in fp8 is used."""

import pytest
import torch
from cases import language_models
from helpers.harness import CPU

import anychip
from anychip.kernels.dsl import e4m3
from anychip.kernels.vector import attention, decode_attention


def small():
    return language_models.build("qwen2", num_hidden_layers=1, layer_types=["full_attention"])


def truncated(levels, nearest=e4m3.nearest_codes):
    return nearest((levels.cast("bitcast", "i32") & -(1 << 20)).cast("bitcast", "f32"))


@pytest.mark.parametrize(
    ("module", "name", "fault", "dtype", "message"),
    [
        (attention, "FP8_FACTOR", 257, "f32", "the logits of prefill have"),
        (decode_attention, "FP8_FACTOR", 257, "f32", "the logits of decode have"),
        (e4m3, "nearest_codes", truncated, "bf16", "stores the keys of caches.0 with"),
    ],
)
@pytest.mark.slow
def test_a_fault_that_is_smaller_than_the_rounding_is_caught(module, name, fault, dtype, message, monkeypatch):
    monkeypatch.setattr(module, name, fault)
    artifact = anychip.compile(small(), targets=CPU, dtype=dtype)
    for _ in range(2):  # a failure is not remembered as a check
        with pytest.raises(anychip.MismatchError, match=message):
            anychip.LLM(artifact, kv_cache_dtype="fp8")
    anychip.LLM(artifact, kv_cache_dtype="fp8", check=False).close()


def test_a_model_with_huge_biases_in_its_keys_is_refused():
    """They are in the channels that RoPE turns least, as Qwen2's are."""
    model = small()
    for layer in model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj:
        layer.bias.data.view(-1, 2, 8)[..., 6:] = torch.randn(len(layer.bias) // 16, 2, 2) * 30
    with pytest.raises(anychip.InputError, match="too coarse for this model"):
        anychip.LLM(anychip.compile(model, targets=CPU), kv_cache_dtype="fp8")
