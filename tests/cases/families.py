"""Model families from small random configs, with inputs of several sizes. Needs only torch and transformers."""

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers as hf

VOCABULARY = 211


@dataclass
class Family:
    module: torch.nn.Module
    calls: list[dict[str, Any]]  # keyword arguments
    dynamic_shapes: Any = None
    example: dict[str, Any] = field(default_factory=dict)  # empty where anychip should infer the inputs


def tokens(batch, length, vocabulary=VOCABULARY, prefix=""):
    """Every row but the first is padded."""
    lengths = torch.cat([torch.tensor([length]), torch.randint(1, length + 1, (batch - 1,))])
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {f"{prefix}input_ids": torch.randint(3, vocabulary, (batch, length)), f"{prefix}attention_mask": mask}


def text(model):
    return Family(model, [tokens(3, 37), tokens(1, 1), {"input_ids": tokens(2, 70)["input_ids"]}])


def text_to_text(model):
    sizes = [(3, 37, 9), (1, 1, 1), (2, 5, 70)]
    return Family(model, [tokens(b, n) | tokens(b, m, prefix="decoder_") for b, n, m in sizes])


def images(model, size=32):
    return Family(model, [{"pixel_values": torch.randn(batch, 3, size, size)} for batch in (3, 1)])


def sizes(**more):
    return {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 72, **more}


def text_sizes(**more):
    return sizes(vocab_size=VOCABULARY, max_position_embeddings=80, **more)


def encoder_decoder_sizes(**more):
    counts = {"layers": 1, "attention_heads": 4, "ffn_dim": 72}
    return {"d_model": 48, **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in counts.items()}, **more}


def resnet_config(**more):
    return hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 24], depths=[1, 1], **more)


def whisper():
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    lengths = {"max_source_positions": 20, "max_target_positions": 80}
    config = hf.WhisperConfig(**encoder_decoder_sizes(vocab_size=VOCABULARY, num_mel_bins=8), **ids, **lengths)
    calls = [{"input_features": torch.randn(b, 8, 40), **tokens(b, n, prefix="decoder_")} for b, n in [(3, 11), (1, 1)]]
    return Family(hf.WhisperForConditionalGeneration(config), calls)


def wav2vec2():
    convolutions = {"conv_dim": [16, 16, 16], "conv_stride": [5, 4, 2], "conv_kernel": [10, 8, 3]}
    positions = {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**sizes(vocab_size=32), **convolutions, **positions))
    return Family(model, [{"input_values": torch.randn(shape)} for shape in [(3, 1003), (1, 400)]])


def clip():
    words = text_sizes(bos_token_id=0, eos_token_id=VOCABULARY - 1)
    config = hf.CLIPConfig(text_config=words, vision_config=sizes(image_size=32, patch_size=8), projection_dim=16)
    calls = [tokens(b, n) | {"pixel_values": torch.randn(m, 3, 32, 32)} for b, n, m in [(3, 37, 2), (1, 2, 1)]]
    for call in calls:
        call["input_ids"][:, call["input_ids"].shape[1] // 2] = VOCABULARY - 1
    return Family(hf.CLIPModel(config), calls)


def detr():
    backbone = resnet_config(out_features=["stage2"])
    config = hf.DetrConfig(**encoder_decoder_sizes(), backbone_config=backbone, num_queries=5, num_labels=4)
    return images(hf.DetrForObjectDetection(config), 224)


def unet():
    import diffusers

    model = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 16),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),  # the middle block has the attention
        norm_num_groups=4,
        cross_attention_dim=24,
        attention_head_dim=2,
    )
    calls = [
        {
            "sample": torch.randn(b, 4, 8, 8),
            "timestep": torch.randint(999, (b,)),
            "encoder_hidden_states": torch.randn(b, n, 24),
        }
        for b, n in [(2, 7), (1, 1), (3, 70)]
    ]
    batch = torch.export.Dim("batch", max=63)  # diffusers takes another path from 64 on
    axes = {
        "sample": {0: batch},
        "timestep": {0: batch},
        "encoder_hidden_states": {0: batch, 1: torch.export.Dim.DYNAMIC},
    }
    return Family(model, calls, axes, calls[0])


_BUILDERS = {
    "bert": lambda: text(hf.BertForMaskedLM(hf.BertConfig(**text_sizes(num_hidden_layers=2)))),
    "distilbert": lambda: text(
        hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**text_sizes(hidden_dim=72)))
    ),
    "roberta": lambda: text(hf.RobertaModel(hf.RobertaConfig(**text_sizes()))),
    "gpt2": lambda: text(hf.GPT2LMHeadModel(hf.GPT2Config(**text_sizes(bos_token_id=0, eos_token_id=0)))),
    "llama": lambda: text(hf.LlamaForCausalLM(hf.LlamaConfig(**text_sizes(num_key_value_heads=2)))),
    "qwen2": lambda: text(hf.Qwen2ForCausalLM(hf.Qwen2Config(**text_sizes(num_key_value_heads=1)))),
    "t5": lambda: text_to_text(
        hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=VOCABULARY, d_model=48, d_kv=12, d_ff=72, num_layers=2, num_decoder_layers=1, num_heads=4
            )
        )
    ),
    "bart": lambda: text_to_text(
        hf.BartForConditionalGeneration(
            hf.BartConfig(**encoder_decoder_sizes(vocab_size=VOCABULARY, max_position_embeddings=80))
        )
    ),
    "vit": lambda: images(
        hf.ViTForImageClassification(hf.ViTConfig(**sizes(image_size=32, patch_size=8, num_labels=7)))
    ),
    "dinov2": lambda: images(hf.Dinov2Model(hf.Dinov2Config(**sizes(image_size=32, patch_size=8)))),
    "resnet": lambda: images(hf.ResNetForImageClassification(resnet_config(num_labels=7)), 224),
    "convnext": lambda: images(
        hf.ConvNextModel(
            hf.ConvNextConfig(
                num_stages=2, hidden_sizes=[8, 24], depths=[1, 1], image_size=64, layer_scale_init_value=0.5
            )
        ),
        64,
    ),
    "mobilenet_v2": lambda: images(
        hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(depth_multiplier=0.02, image_size=32, num_labels=7))
    ),
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "clip": clip,
    "detr": detr,
    "unet": unet,
}
NAMES = list(_BUILDERS)


def build(name):
    """transformers starts with small weights and zero biases, under which a wrong mask or a lost bias barely shows."""
    torch.manual_seed(0)
    family = _BUILDERS[name]()
    with torch.no_grad():
        for key, tensor in family.module.state_dict().items():
            if not tensor.is_floating_point() or tensor.ndim == 0:
                continue
            if tensor.ndim == 1:
                tensor += 0.2 * torch.rand_like(tensor) - 0.1
            elif name != "t5":  # which does not scale its scores, and relies on its own start instead
                tensor.normal_(0, tensor[0].numel() ** -0.5)
            assert tensor.isfinite().all(), key
    family.module.eval()
    return family


def tensors(output):
    """An output's tensors by name, leaving out a cache."""
    flat = {}
    for name, value in output.items():
        if isinstance(value, torch.Tensor):
            flat[name] = value
        elif hasattr(value, "items"):
            flat |= {f"{name}.{inner}": tensor for inner, tensor in tensors(value).items()}
    return flat
