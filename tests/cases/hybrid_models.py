"""Small random language models with recurrent layers, wide heads, sinks, or RoPE that follows the length."""

import torch
import transformers as hf

from cases.language_models import MIXED, SIZES

_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
_LONG = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 32, "factor": 8.0}
CONFIGS = {
    "qwen3.5": lambda: hf.Qwen3_5TextConfig(**SIZES | _DELTA),
    "qwen3-next": lambda: hf.Qwen3NextConfig(**SIZES | _DELTA | _EXPERTS, shared_expert_intermediate_size=32),
    "lfm2": lambda: hf.Lfm2Config(**SIZES, layer_types=["conv", "full_attention"], conv_bias=True),
    "gemma3": lambda: hf.Gemma3TextConfig(**SIZES | MIXED, head_dim=16),
    "gemma4": lambda: hf.Gemma4TextConfig(
        **SIZES | MIXED | _SHARED, head_dim=32, global_head_dim=512, hidden_size_per_layer_input=16,
        vocab_size_per_layer_input=300,
    ),
    "gpt-oss": lambda: hf.GptOssConfig(**SIZES | MIXED, head_dim=16, num_local_experts=4, num_experts_per_tok=2),
    "deepseek-v3": lambda: hf.DeepseekV3Config(
        **SIZES | {"num_key_value_heads": 4}, q_lora_rank=24, kv_lora_rank=16, qk_nope_head_dim=16, qk_rope_head_dim=8,
        v_head_dim=12, first_k_dense_replace=2,
    ),
    "dynamic rope": lambda: hf.LlamaConfig(
        **SIZES | {"max_position_embeddings": 32},
        rope_parameters={"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
    ),
    "longrope": lambda: hf.Phi3Config(
        **SIZES, original_max_position_embeddings=32,
        rope_parameters=_LONG | {"short_factor": [1.0, 1.5] * 4, "long_factor": [2.0, 5.0] * 4},
    ),
}  # fmt: skip


def build(name):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    for path, parameter in model.named_parameters():
        if path.endswith("A_log"):  # as it is initialised, a state is forgotten within a token or two
            parameter.data -= 4
        if name == "gemma4" and path.endswith("q_norm.weight"):  # it has no other scale for its scores
            parameter.data *= len(parameter) ** -0.5
    return model
