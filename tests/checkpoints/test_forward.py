"""Real checkpoints compile by name, and agree with PyTorch at sizes other than the compile's own.

The marked ones need timm. It brings torchvision, which pins its own torch, so give it an environment of its own.
"""

import numpy as np
import pytest
import torch
from helpers.on_demand import backend_of, targets_for

import anychip
from anychip.artifact.reference import stored_calls
from anychip.core import sizes
from anychip.core.dtypes import to_numpy, to_torch
from anychip.core.tolerances import difference, tolerance_for
from anychip.models.huggingface import hub
from anychip.targets import devices

CHECKPOINTS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "microsoft/resnet-50",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "facebook/bart-large-mnli",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
    pytest.param("timm/resnet18.a1_in1k", marks=pytest.mark.timm),
    pytest.param("facebook/detr-resnet-50", marks=pytest.mark.timm),
)
ONLY_COMPILED = ["cuda:sm_90", "rocm:gfx942"]
# lavapipe is slow, so there the largest get one small shape.
SMALL_SHAPES = {
    "facebook/bart-large-mnli": {"input_ids": [1, 16]},
    "google/vit-base-patch16-224": {"pixel_values": [1, 3, 224, 224]},
    "facebook/dinov2-small": {"pixel_values": [1, 3, 224, 224]},
    "openai/whisper-tiny": {"input_features": [1, 80, 3000], "decoder_input_ids": [1, 4]},
}


def compiled(name: str, targets: list[str], shapes: dict | None) -> tuple[anychip.Artifact, torch.nn.Module]:
    if not name.startswith("timm/"):
        artifact = anychip.compile(name, targets=targets, shapes=shapes, generate=False)
        return artifact, hub.load(name, remote_code=False).float()
    import timm

    module = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    batch = ({0: torch.export.Dim.DYNAMIC},)
    return anychip.compile(module, (torch.randn(2, 3, 224, 224),), None, batch, targets), module


def other_inputs(artifact: anychip.Artifact) -> dict[str, torch.Tensor]:
    """The reference's inputs, in another order and with every dynamic size one larger."""
    specs, arrays = artifact.main.signature.inputs, stored_calls(artifact, artifact.main)[0].inputs
    values = sizes.solve([(spec.shape, array.shape) for spec, array in zip(specs, arrays, strict=True)])
    inputs = {}
    for spec, array in zip(specs, arrays, strict=True):
        for axis, size in enumerate(spec.shape):
            length = sizes.evaluate(size, {symbol: value + 1 for symbol, value in values.items()})
            array = array.take(np.arange(length) + (axis == 0), axis, mode="wrap")
        inputs[spec.name] = to_torch(array)
    return inputs


@pytest.mark.parametrize("name", CHECKPOINTS)
@torch.no_grad()
def test_checkpoint(name, device, pytestconfig):
    slow = any(each.emulated for each in devices.usable(backend_of(device)))
    targets = [*targets_for(pytestconfig, [device]), *ONLY_COMPILED * (device == "cpu")]
    artifact, module = compiled(name, targets, SMALL_SHAPES.get(name) if slow else None)
    inputs, program = other_inputs(artifact), artifact.main.program
    expected = module(**{key: value.float() if value.is_floating_point() else value for key, value in inputs.items()})
    first = program.signature.outputs[0].name
    actual = to_numpy(anychip.load(artifact, device).run(inputs)[first])
    gap = difference(actual, to_numpy(expected if isinstance(expected, torch.Tensor) else expected[first]))
    print(f"{first} in {program.precision}: {gap}")
    assert gap.within(max(artifact.main.cases[0].outputs[0].tolerance, tolerance_for(actual.dtype, program.precision)))
