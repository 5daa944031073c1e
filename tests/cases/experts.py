"""Small random mixtures of experts."""

import torch
import transformers as hf

from cases.language_models import SIZES

_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
CONFIGS = {
    "mixtral": lambda: hf.MixtralConfig(**SIZES, num_local_experts=4),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(**SIZES, **_ROUTED, num_experts=19, norm_topk_prob=True),
    "qwen2_moe": lambda: hf.Qwen2MoeConfig(**SIZES, **_ROUTED, num_experts=6, shared_expert_intermediate_size=48),
    "olmoe": lambda: hf.OlmoeConfig(**SIZES, num_experts=8, num_experts_per_tok=3),
    "granitemoe": lambda: hf.GraniteMoeConfig(**SIZES, num_local_experts=5),
    "deepseek_v3": lambda: hf.DeepseekV3Config(
        **SIZES | _LATENT | _ROUTED | {"num_key_value_heads": 4},
        n_routed_experts=16, n_group=4, topk_group=2, first_k_dense_replace=1,
    ),
    "gpt_oss": lambda: hf.GptOssConfig(
        **SIZES, head_dim=16, num_local_experts=8, num_experts_per_tok=2, sliding_window=21,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4},
    ),
}  # fmt: skip


def build(name, **changes):
    torch.manual_seed(0)
    config = CONFIGS[name]()
    config.update(changes)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    model = hf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        if key.endswith("bias"):  # transformers starts them at zero
            tensor.normal_(0, 0.1)
    for layer in model.model.layers if name == "gpt_oss" else ():
        layer.mlp.experts.limit = 1.5  # so that it clamps. Not every release of transformers reads that from the config
    return model


def block(name, **changes):
    """The last layer's router and experts, as a user's own module."""
    return Block(build(name, **changes).model.layers[-1].mlp)


class Block(torch.nn.Module):
    def __init__(self, moe):
        super().__init__()
        self.moe = moe

    def forward(self, x):
        mixed = self.moe(x[None])
        return x + (mixed[0] if isinstance(mixed, tuple) else mixed)[0]
