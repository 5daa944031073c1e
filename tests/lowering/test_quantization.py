"""Recipes, budgets and calibration data, as far as the quantized program."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.harness import DYNAMIC, without_code
from PIL import Image
from torch import nn, randn

import anychip
from anychip.comparison.perplexity import fluency
from anychip.core.program import TensorSpec
from anychip.models.huggingface.preprocessing import pixels


def test_images_of_16_bits_keep_their_shades_in_a_folder_without_a_processor(tmp_path):
    Image.fromarray(np.array([[0, 32768], [16384, 65535]], np.uint16)).save(file := tmp_path / "deep.png")
    subject = SimpleNamespace(model=SimpleNamespace(name_or_path=tmp_path))
    signature = SimpleNamespace(inputs=[TensorSpec("x", "f32", (1, 1, 2, 2))])
    assert (pixels(subject, [file], signature)["x"] * 255).round().ravel().tolist() == [0, 128, 64, 255]


def test_perplexity_is_refused_where_later_tokens_are_seen():
    def run(inputs):
        return {"logits": np.eye(4)[inputs["input_ids"]][:, ::-1]}

    with pytest.raises(anychip.InputError, match="depend on later tokens"):
        fluency([np.array([[1, 2, 3, 1]])], SimpleNamespace(run=run), None)


def test_calibration_data_unlike_the_example_is_warned_of(caplog):
    module, x = nn.Linear(64, 64), randn(32, 64)
    calibration = [randn(32, 64) * torch.logspace(-4, 0, 64) for _ in range(9)]
    without_code(module, x, quantize="w8a8", calibration=calibration)
    assert "Check that the data is like the model's real inputs" in caplog.text


@pytest.mark.parametrize(
    ("calibration", "words"),
    [
        ([], "is empty"),
        ({"input": np.zeros((0, 8), np.float32)}, "is empty"),
        ([randn(2, 7)], r"compiled for f32\[.*, 8\].*\[2, 7\]"),
        ({"x": randn(2, 8)}, r"called with \(x\)"),
        (torch.full((2, 8), torch.nan), "NaN"),
        (["words"], "no tokenizer"),
        ("absent.txt", "no file"),
        (3, "Cannot calibrate on a"),
    ],
)
def test_a_bad_calibration_is_refused(calibration, words):
    with pytest.raises(anychip.CompileError, match=words):
        anychip.compile(nn.Linear(8, 8), randn(2, 8), None, ({0: DYNAMIC},), quantize="int4", calibration=calibration)


@pytest.mark.falls_back
def test_other_mistakes_are_refused(caplog):
    module, ids = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8)), torch.tensor([1, 2])
    with pytest.raises(anychip.CompileError, match="'lm_head' matches no layer"):
        anychip.compile(module, ids, quantize={"scheme": "int8", "skip": ["lm_head"]})
    with pytest.raises(anychip.CompileError, match="calibration does not fit"):
        anychip.compile(module, ids, quantize="int4", calibration=[ids + 4])
    with pytest.raises(anychip.CompileError, match="Also give a scheme"):
        anychip.compile(module, ids, calibration=[ids])
    module[1].weight.data[0, 0] = torch.inf
    with pytest.raises(anychip.CompileError, match=r"1\.weight has NaN or infinite"):
        anychip.compile(module, ids, quantize="int8")
    assert "Trying again" not in caplog.text
