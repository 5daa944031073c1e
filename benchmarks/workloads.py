"""The models of the CPU benchmark, each with its inputs and the output that is compared."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import transformers as hf

from benchmarks.calls import MINILM, SMOLLM


@dataclass
class Workload:
    model: hf.PreTrainedModel
    inputs: dict[str, torch.Tensor]
    output: str
    fusions: str | None = None  # the kind of model, for ONNX Runtime's transformer optimiser

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.inputs.items()}

    def eager(self) -> np.ndarray:
        return self.model(**self.inputs)[self.output].numpy()


class Plain(torch.nn.Module):
    """Tensors in and one tensor out, for the peers' exporters."""

    def __init__(self, workload: Workload):
        super().__init__()
        self.model, self.names, self.output = workload.model, list(workload.inputs), workload.output

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[self.output]


def _text(name: str, batch: int, length: int) -> Workload:
    causal = name == SMOLLM
    model = (hf.AutoModelForCausalLM if causal else hf.AutoModel).from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    ids = torch.randint(model.config.vocab_size, (batch, length))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return Workload(model, inputs, "logits" if causal else "last_hidden_state", "gpt2" if causal else "bert")


def _image(name: str, fusions: str | None = None) -> Workload:
    model = hf.AutoModelForImageClassification.from_pretrained(name)
    return Workload(model, {"pixel_values": torch.randn(1, 3, 224, 224)}, "logits", fusions)


def _mobilenet() -> Workload:
    """With seeded weights, and the statistics that they give its batch norms."""
    model = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1001))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.bias.data.fill_(1.5)  # without this, random layers amplify rounding as trained ones do not
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return Workload(model, {"pixel_values": torch.randn(1, 3, 224, 224)}, "logits")


def _whisper() -> Workload:
    encoder = hf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return Workload(encoder, {"input_features": torch.randn(1, 80, 3000)}, "last_hidden_state", "bart")


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "minilm-8x128": partial(_text, MINILM, 8, 128),
    "minilm-1x16": partial(_text, MINILM, 1, 16),
    "bert-base-1x128": partial(_text, "google-bert/bert-base-uncased", 1, 128),
    "resnet-50": partial(_image, "microsoft/resnet-50"),
    "mobilenet-v2": _mobilenet,
    "vit-base": partial(_image, "google/vit-base-patch16-224", "vit"),
    "whisper-tiny-encoder": _whisper,
    "smollm2-128": partial(_text, SMOLLM, 1, 128),
    "smollm2-1024": partial(_text, SMOLLM, 1, 1024),
}


def make(name: str) -> Workload:
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    workload.model.eval()
    return workload
