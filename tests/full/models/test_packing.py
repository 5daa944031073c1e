"""A compiled encoder packs its texts, and its answers are those that PyTorch gives each text alone."""

import numpy as np
import pytest
import transformers as hf
from helpers.eager_pipelines import eager_pipeline
from helpers.harness import CPU
from unit.test_packing import TEXTS, any_size, numbers, saved  # noqa: F401 - a fixture

import anychip
from anychip.cli import main
from anychip.preprocessing.packing import METHOD


def test_a_classifier(tmp_path, capsys):
    (model := saved(tmp_path, hf.RobertaForSequenceClassification, output_hidden_states=True)).save_pretrained(tmp_path)
    artifact = anychip.compile(tmp_path, targets=[CPU, "vulkan"], cache=False)
    wanted = [eager_pipeline(model)(text, "the cafe") for text in TEXTS]
    for device in ("cpu", "vulkan"):
        loaded = anychip.load(artifact, device)
        found = anychip.Pipeline(loaded)(TEXTS, "the cafe")
        assert METHOD in loaded.methods
        np.testing.assert_allclose([*map(numbers, found)], [*map(numbers, wanted)], atol=1e-5)
    artifact.save(path := tmp_path / "model.anychip")
    (tmp_path / "texts.txt").write_text("\r\n".join(TEXTS[:3]) + "\r\n", "utf-8-sig", newline="")
    given = ["--texts", str(tmp_path / "texts.txt"), "--pair", "the cafe", "--top", "1", "--device", "cpu"]
    assert main(["run", str(path), *given]) == 0
    best = [answer["labels"][0] for answer in wanted[:3]]
    assert capsys.readouterr().out == "".join(f"{each['score']:.4f}  {each['label']}\n" for each in best)


def test_the_packed_method_is_quantized_as_forward_is(tmp_path):
    saved(tmp_path, hf.BertModel, hidden_size=64, intermediate_size=64, num_hidden_layers=1).save_pretrained(tmp_path)
    artifact = anychip.compile(tmp_path, targets=CPU, quantize="w8a8", calibration=TEXTS * 20, cache=False)
    errors, pipeline = artifact.manifest.quantization.errors, anychip.Pipeline(anychip.load(artifact))
    assert errors[f"{METHOD}.last_hidden_state"] == pytest.approx(errors["last_hidden_state"], rel=0.05)
    alone = [pipeline(text)["embedding"] for text in TEXTS]
    np.testing.assert_allclose([*map(numbers, pipeline(TEXTS))], alone, atol=1e-2)
