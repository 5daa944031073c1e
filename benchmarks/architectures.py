"""The models of the wide benchmark, with seeded weights. Each has its published widths, and fewer layers.

timm, torchvision and diffusers are imported only for their own models.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from torch.utils import _pytree as pytree

Inputs = dict[str, Tensor]


class Flat(nn.Module):
    """Tensors in and one tensor out, which every peer's exporter takes."""

    def __init__(self, model: nn.Module, names: list[str], positional: bool):
        super().__init__()
        self.model, self.names, self.positional = model, names, positional

    def forward(self, *inputs: Tensor) -> Tensor:
        output = self.model(*inputs) if self.positional else self.model(**dict(zip(self.names, inputs, strict=True)))
        return pytree.tree_leaves(output)[0]


@dataclass(frozen=True)
class Architecture:
    field: str
    model: Callable[[], nn.Module]
    inputs: Callable[[int], Inputs]  # for a batch size
    gpu_batch: int
    cpu_batch: int = 1
    positional: bool = False

    def module(self) -> Flat:
        """Seeded on the CPU, so that every machine makes the same one."""
        torch.manual_seed(0)
        model = self.model().eval()
        with torch.no_grad():
            for part in model.modules():
                _as_if_trained(part)
        return Flat(model, list(self.inputs(1)), self.positional).eval()

    def example(self, batch: int) -> tuple[Tensor, ...]:
        torch.manual_seed(1)
        return tuple(self.inputs(batch).values())


def _as_if_trained(module: nn.Module) -> None:
    """Libraries start some weights at or near zero, which would hide whole branches from the check of the result."""
    if isinstance(module, nn.modules.conv._ConvNd) and not hasattr(module, "parametrizations"):
        module.weight.normal_(0, module.weight[0].numel() ** -0.5)
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.abs().max() < 1e-4:
            parameter.normal_(0, 0.02) if "bias" in name or parameter.squeeze().ndim > 1 else parameter.fill_(0.5)


def _transformers(name: str, config: str, **settings: Any) -> nn.Module:
    return getattr(hf, name)(getattr(hf, config)(**settings))


def _tokens(length: int, batch: int) -> Inputs:
    """Every row but the first is padded."""
    lengths = torch.cat([torch.tensor([length]), torch.randint(length // 2, length, (batch - 1,))])
    ids = torch.randint(5, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": (torch.arange(length) < lengths[:, None]).long()}


def _floats(name: str, *shape: int) -> Callable[[int], Inputs]:
    return lambda batch: {name: torch.randn(batch, *shape)}


def _text(name: str, config: str = "", length: int = 256, batch: int = 16, **settings: Any) -> Architecture:
    model = partial(_transformers, f"{name}Model", f"{config or name}Config", vocab_size=32000, **settings)
    return Architecture("text", model, partial(_tokens, length), batch)


def _timm(name: str, batch: int = 64, **settings: Any) -> Architecture:
    def model() -> nn.Module:
        import timm

        return getattr(timm.models, name)(**settings)

    return Architecture("vision", model, _floats("x", 3, 224, 224), batch)


def _torchvision(make: Callable[[Any], nn.Module], *shape: int, batch: int, field: str = "vision") -> Architecture:
    def model() -> nn.Module:
        from torchvision import models

        return make(models)

    return Architecture(field, model, _floats("x", *shape), batch, positional=True)


def _retinanet(models: Any) -> nn.Module:
    """Its feature pyramid and its box head, with group norms, without the suppression of overlapping boxes."""
    backbone = models.detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, returned_layers=[2, 3, 4]
    )
    head = models.detection.retinanet.RetinaNetRegressionHead(256, 9, partial(nn.GroupNorm, 32))
    head.conv = head.conv[:2]
    return _Detector(backbone, head)


def _ssdlite(models: Any) -> nn.Module:
    whole = models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    return _Detector(whole.backbone, whole.head.classification_head)


class _Detector(nn.Module):
    def __init__(self, backbone: nn.Module, head: nn.Module):
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(list(self.backbone(images).values()))


def _deeplab(models: Any) -> nn.Module:
    backbone = models.ResNet(models.resnet.Bottleneck, [1, 1, 2, 1], replace_stride_with_dilation=[False, False, True])
    return models.segmentation.deeplabv3._deeplabv3_resnet(backbone, 21, False)


def _detr() -> nn.Module:
    backbone = hf.ResNetConfig(depths=[1, 1, 1, 1], out_features=["stage4"])
    return _transformers("DetrForObjectDetection", "DetrConfig", backbone_config=backbone, **_TWO_EACH)


def _audio(name: str, **settings: Any) -> Architecture:
    model = partial(_transformers, f"{name}Model", f"{name}Config", num_hidden_layers=2, **settings)
    return Architecture("audio", model, _floats("input_values", 32000), 16)


def _whisper() -> nn.Module:
    sizes = {"d_model": 512, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048, "encoder_layers": 2}
    return hf.models.whisper.modeling_whisper.WhisperEncoder(hf.WhisperConfig(**sizes))


def _diffusers(name: str, part: str = "", **settings: Any) -> Callable[[], nn.Module]:
    def model() -> nn.Module:
        import diffusers

        return getattr(diffusers, name)(**settings).get_submodule(part)

    return model


def _latents(name: str, **others: Callable[[int], Tensor]) -> Callable[[int], Inputs]:
    def inputs(batch: int) -> Inputs:
        given = {name: torch.randn(batch, 4, 32, 32), "timestep": torch.randint(1000, (batch,))}
        return given | {other: make(batch) for other, make in others.items()}

    return inputs


def _perceptron(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))


class _Recommender(nn.Module):
    """Criteo's 13 numbers and 26 categories. DLRM takes the pairs' products, and DCN-v2 has cross layers."""

    def __init__(self, crosses: int):
        super().__init__()
        width = 27 * 64 if crosses else 64 + 27 * 13
        self.tables = nn.ModuleList(nn.Embedding(10000, 64) for _ in range(26))
        self.bottom, self.top = _perceptron(13, 512, 256, 64), _perceptron(width, 1024, 512, 256)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 256, bias=False), nn.Linear(256, width)) for _ in range(crosses)
        )
        self.score = nn.Linear(256, 1)
        self.register_buffer("pairs", torch.tril_indices(27, 27, -1))

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        features = torch.stack([dense, *(table(categories[:, n]) for n, table in enumerate(self.tables))], 1)
        if self.crosses:
            first = x = features.flatten(1)
            for cross in self.crosses:
                x = first * cross(x) + x
        else:
            x = torch.cat([dense, (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]], 1)
        return self.score(self.top(x)).sigmoid()


def _clicks(batch: int) -> Inputs:
    return {"numbers": torch.randn(batch, 13), "categories": torch.randint(10000, (batch, 26))}


_TWO, _TWO_EACH = {"num_hidden_layers": 2}, {"encoder_layers": 2, "decoder_layers": 2}
_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, **_TWO}
_DECODER = {"hidden_size": 1024, "intermediate_size": 3072, "use_cache": False, "length": 512, "batch": 8, **_TWO}
_DEBERTA = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
_NO_SPECIAL_TOKENS = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
_IMAGE = _floats("pixel_values", 3, 224, 224)
_UNET = {
    "block_out_channels": (320, 640),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "layers_per_block": 1,
    "cross_attention_dim": 768,
}
_VAE = {
    "block_out_channels": (128, 256),
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}

ARCHITECTURES = {
    "bert": _text("Bert", **_TWO),
    "deberta-v3": _text("DebertaV2", **_BASE, **_DEBERTA),
    "mpnet": _text("MPNet", **_TWO),
    "t5-encoder": _text("T5Encoder", "T5", d_model=768, d_ff=2048, num_heads=12, num_layers=2),
    "modernbert": _text("ModernBert", **_NO_SPECIAL_TOKENS, **_TWO),
    "mobilebert": _text("MobileBert", **_TWO),
    "bloom": _text("Bloom", hidden_size=1024, n_head=16, n_layer=2, use_cache=False),
    "qwen3": _text("Qwen3", num_attention_heads=16, num_key_value_heads=8, **_DECODER),
    "convnext": _timm("convnext_tiny", depths=(1, 1, 2, 1)),
    "efficientnet": _timm("efficientnet_b0"),
    "swin": _timm("swin_tiny_patch4_window7_224", depths=(2, 2, 2, 1)),
    "resnext": _timm("resnext50_32x4d", layers=(1, 1, 1, 1)),
    "mlp-mixer": _timm("MlpMixer", num_blocks=2, embed_dim=768),
    "poolformer": _timm("poolformer_s12"),
    "dinov2": Architecture("vision", partial(_transformers, "Dinov2Model", "Dinov2Config", **_TWO), _IMAGE, 32),
    "segformer": Architecture(
        "vision",
        partial(_transformers, "SegformerForSemanticSegmentation", "SegformerConfig", depths=[1] * 4),
        _IMAGE,
        32,
    ),
    "densenet": _torchvision(lambda models: models.DenseNet(block_config=(3, 4, 6)), 3, 224, 224, batch=64),
    "shufflenet": _torchvision(
        lambda models: models.ShuffleNetV2([2, 3, 2], [24, 116, 232, 464, 1024]), 3, 224, 224, batch=128
    ),
    "deeplab-v3": _torchvision(_deeplab, 3, 256, 256, batch=16),
    "r3d": _torchvision(lambda models: models.video.r3d_18(), 3, 8, 56, 56, batch=16),
    "retinanet": _torchvision(_retinanet, 3, 320, 320, batch=16, field="detection"),
    "ssdlite": _torchvision(_ssdlite, 3, 320, 320, batch=32, field="detection"),
    "detr": Architecture("detection", _detr, _floats("pixel_values", 3, 384, 384), 16),
    "wav2vec2": _audio("Wav2Vec2"),
    "wavlm": _audio("WavLM", feat_extract_norm="layer", do_stable_layer_norm=True),
    "whisper-encoder": Architecture("audio", _whisper, _floats("input_features", 80, 3000), 8),
    "hifi-gan": Architecture(
        "audio",
        partial(_transformers, "SpeechT5HifiGan", "SpeechT5HifiGanConfig", resblock_kernel_sizes=[7]),
        _floats("spectrogram", 64, 80),
        16,
    ),
    "unet": Architecture(
        "diffusion",
        _diffusers("UNet2DConditionModel", **_UNET),
        _latents("sample", encoder_hidden_states=lambda batch: torch.randn(batch, 77, 768)),
        8,
    ),
    "vae-decoder": Architecture(
        "diffusion", _diffusers("AutoencoderKL", "decoder", **_VAE), _floats("sample", 4, 32, 32), 32
    ),
    "dit": Architecture(
        "diffusion",
        _diffusers("DiTTransformer2DModel", num_layers=2),
        _latents("hidden_states", class_labels=lambda batch: torch.randint(1000, (batch,))),
        16,
    ),
    "dlrm": Architecture("recommendation", partial(_Recommender, 0), _clicks, 16384, 512),
    "dcn-v2": Architecture("recommendation", partial(_Recommender, 3), _clicks, 16384, 512),
}
