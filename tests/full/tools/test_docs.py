"""The manual's examples run as they are written.

Each model id is a folder here with a tiny model of its kind, and of the targets only this machine's CPU is built.
Blocks marked `python` are executed, and so are the `anychip` commands in blocks without a language.
"""

import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from cases import adapters, encoder_decoders, language_models, vision_models
from e2e.test_pipeline import text_model
from e2e.test_serving import serving
from helpers.harness import CPU
from PIL import Image
from unit.test_docs import PAGES, ROOT

import anychip
from anychip import compiler
from anychip.cli import main
from anychip.compiler import stages
from anychip.targets import TARGETS, parse_targets


class Features(torch.nn.Linear):
    def forward(self, features):
        return super().forward(features)


def furnish():
    text_model("sentence-transformers/all-MiniLM-L6-v2", hf.BertModel, vocab_size=8000, max_position_embeddings=128)
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    text_model(name, hf.BertForSequenceClassification, vocab_size=8000)
    llama = language_models.build("llama", num_hidden_layers=1, max_position_embeddings=1024)
    for part in (llama, language_models.tokenizer()):
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in ("sql", "poet"):
        adapters.saved(llama, f"adapters/{name}")
    Path("SmolLM2-135M-Instruct").symlink_to("HuggingFaceTB/SmolLM2-135M-Instruct")  # the name that its file keeps
    vision_models.Family("smolvlm").save(Path("HuggingFaceTB/SmolVLM-256M-Instruct"))
    for part in (encoder_decoders.build("t5"), language_models.tokenizer()):
        part.save_pretrained("google-t5/t5-small")
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    for part in (hf.ResNetForImageClassification(config), hf.ConvNextImageProcessorPil(size={"shortest_edge": 224})):
        part.save_pretrained("microsoft/resnet-50")
    module, x = Features(32, 4), torch.randn(2, 32)
    torch.export.save(torch.export.export(module, (x,)), "model.pt2")
    torch.onnx.export(module, x, "model.onnx", input_names=["features"], dynamic_axes={"features": [0]}, dynamo=False)
    main(["compile", "model.onnx", "-t", f"{CPU},vulkan", "-o", "both.anychip"])
    np.savez("in.npz", features=x)
    Image.effect_noise((300, 200), 60).save("cat.jpg")
    for name in ("text.txt", "other.txt"):
        Path(name).write_text(f"The sky is blue in {name}, once upon a time. " * 9)
    shutil.copytree(ROOT / "examples", "examples")


def runnable(names, *arithmetic):
    parse_targets(names, *arithmetic)
    return [TARGETS[CPU]]


@pytest.mark.filterwarnings("ignore")
def test_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    furnish()
    for user in (compiler, stages):
        monkeypatch.setattr(user, "parse_targets", runnable)
    ran = 0
    for page in PAGES:
        names, port = {"anychip": anychip}, 0
        if page.name == "compare.md":
            shutil.copy("both.anychip", "model.anychip")
        with ExitStack() as servers:
            for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
                if language == "python":
                    exec(compile(block.replace(":8000/", f":{port}/"), page.name, "exec"), names)
                for line in re.findall(r"^(?:\w+\$ +)?anychip (.*)", "" if language else block, re.M):
                    command, *options = shlex.split(line, comments=True)
                    if command == "serve":
                        port = servers.enter_context(serving(*options, "--port", "0")).port
                    else:
                        options += ["--seconds", "0.1"] * (command in ("tune", "bench"))
                        assert main([command, *options]) == 0, f"{page.name}: {line}\n{capsys.readouterr().err}"
                    ran += 1
    assert ran >= 31
