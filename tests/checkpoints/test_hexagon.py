"""Real checkpoints, and every small family, on the Hexagon emulator. They need the plug-in of plugins/hexagon."""

import pytest
import torch
import transformers as hf
from cases import families
from helpers.hexagon import NPU, assert_family_agrees, assert_model_agrees

import anychip
from anychip.models.huggingface import hub

TEXTS = ["The sky is blue because air scatters short wavelengths more than long ones.", "Why is it red at sunset?"]


def texts(name):
    return dict(hf.AutoTokenizer.from_pretrained(name)(TEXTS, padding="max_length", max_length=32, return_tensors="pt"))


def image(name):
    """Patches of colour, which a network finds more like a photo than noise."""
    return {"pixel_values": torch.nn.functional.interpolate(torch.randn(1, 3, 14, 14), 224, mode="bicubic")}


CHECKPOINTS = {
    "sentence-transformers/all-MiniLM-L6-v2": texts,
    "microsoft/resnet-50": image,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": texts,
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint(name, tmp_path):
    inputs, file = CHECKPOINTS[name](name), tmp_path / "model.anychip"
    module = hub.load(name, remote_code=False).float()
    inputs = {key: x for key, x in inputs.items() if key != "token_type_ids" or module.config.model_type == "bert"}
    shapes = {key: list(x.shape) for key, x in inputs.items()}
    anychip.compile(name, targets=["cpu", "cuda", NPU], dtype="f16", shapes=shapes).save(file)
    assert {target.partition(":")[0] for target in anychip.Artifact.open(file).targets} == {"cpu", "cuda", "npu"}
    for device in ("cpu", "npu"):
        print(device)
        assert_model_agrees(anychip.load(file, device), module, inputs)


@pytest.mark.parametrize("name", [name for name in families.NAMES if name != "unet"])
def test_family(name):
    assert_family_agrees(name)


def test_a_diffusion_model_is_refused_for_its_angles():
    with pytest.raises(anychip.CompileError, match=r"Cannot compile .* in time_proj"):
        assert_family_agrees("unet")
