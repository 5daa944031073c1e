"""A file with code for the NPU beside that for a CPU, through the public calls."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from cases import families
from helpers.harness import CPU
from helpers.hexagon import NPU, assert_model_agrees, fixed
from helpers.plugins import installed

import anychip
from anychip.cli import main
from anychip.core.records import replace
from anychip.core.tolerances import TOLERANCES, difference


def bert():
    return families.build("distilbert").module


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("hexagon") / "bert.anychip"
    anychip.compile(bert(), targets=[NPU, CPU], **fixed(families.tokens(2, 9))).save(path)
    return path


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr("anychip_hexagon.qnn.compile_context", None)


def assert_agrees(model, module):
    assert_model_agrees(model, module, families.tokens(2, 9))


def unchecked(file):
    artifact = anychip.Artifact.open(file)
    return artifact.with_entry(artifact.main.with_module(replace(artifact.main.module(NPU), checked_on=())))


def test_the_stored_code_runs_and_is_checked(file, no_compiler):
    model = anychip.load(file, "npu")
    assert (model.device, model.target, model.status) == ("npu:0", NPU, "checked when compiled")
    assert_agrees(model, bert())
    assert anychip.load(unchecked(file), "npu").status == "checked against PyTorch's reference"


def test_the_check_catches_wrong_code(file, monkeypatch):
    from anychip_hexagon.rules import activations

    monkeypatch.setitem(activations._ACTIVATIONS, "gelu", activations._ACTIVATIONS["tanh"])
    with pytest.raises(anychip.MismatchError, match=f"The code for {NPU} disagrees with PyTorch"):
        anychip.compile(file, targets=NPU)
    with pytest.raises(anychip.MismatchError, match="wrong results on npu:0"):
        anychip.load(unchecked(file).without_weights(), "npu", bert().state_dict())


def test_auto_takes_the_cpu_before_the_emulator(file, monkeypatch):
    monkeypatch.setattr("anychip_hexagon.HexagonBackend.priority", 99)
    assert anychip.load(file).device == "cpu"


def test_other_weights_replace_those_in_the_stored_code(file):
    other = bert()
    other.classifier.weight.data.neg_()
    assert_agrees(anychip.load(file, "npu", other.state_dict()), other)


def test_a_file_without_weights_has_no_copy_of_them(file, tmp_path):
    anychip.Artifact.open(file).save(bare := tmp_path / "bare.anychip", weights=False)
    assert b"ep_cache_context" in file.read_bytes() and b"ep_cache_context" not in bare.read_bytes()
    assert_agrees(anychip.load(bare, "npu", bert().state_dict()), bert())


def test_a_compile_that_is_too_large_to_cache_whole_is_repeated(tmp_path, monkeypatch):
    from anychip.compiler.caching import cache

    config = hf.ViTConfig(**families.sizes(image_size=8, patch_size=8))
    hf.ViTModel(config).save_pretrained(tmp_path / "vit")
    monkeypatch.setattr(cache, "LIMIT", 1 << 19)
    options = {"targets": NPU, "dtype": "f16", "shapes": {"pixel_values": [1, 3, 8, 8]}}
    first, second = (anychip.compile(tmp_path / "vit", **options) for _ in range(2))
    assert first.size() > cache.LIMIT // 4 and first.sections.keys() == second.sections.keys()


def test_the_commands_cover_it(file, capsys):
    assert main(["devices", "--json"]) == 0
    (row,) = (row for row in json.loads(capsys.readouterr().out) if row["backend"] == "npu")
    assert row["emulated"] and row["targets"] == [NPU]
    assert main(["inspect", str(file)]) == 0
    assert re.search("agrees with PyTorch on Hexagon emulator.* MB compiled with the weights", capsys.readouterr().out)
    assert main(["compare", str(file), "--devices", "npu", "--json"]) == 0
    assert '"agrees"' in capsys.readouterr().out


def test_it_loads_without_pytorch_and_with_telemetry_off(file):
    program = """import os, sys
sys.modules.update(dict.fromkeys(["torch", "torch_mlir", "transformers", "iree"]))

def watch(event, args):
    if event == "import" and args[0] == "onnxruntime":
        print(os.environ["ORT_DISABLE_TELEMETRY"])

sys.addaudithook(watch)
import anychip, numpy
print(anychip.load(sys.argv[1], "npu")(numpy.full((2, 9), 7))["logits"].tolist())"""
    without = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    printed = subprocess.check_output([sys.executable, "-c", program, file], env=without, text=True)
    setting, logits = printed.splitlines()  # the emulator's greeting is not among them
    expected = bert()(torch.full((2, 9), 7)).logits.detach().numpy()
    assert setting == "1" and difference(np.array(json.loads(logits)), expected).within(TOLERANCES["f16"])


def test_without_the_plugin_the_other_targets_work(file, tmp_path):
    with installed(tmp_path):
        assert_agrees(anychip.load(file), bert())
        with pytest.raises(anychip.DeviceError, match=r"anychip-hexagon.* pip install \./plugins/hexagon"):
            anychip.load(file, "npu")
