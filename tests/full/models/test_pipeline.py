"""The other tasks of `Pipeline`, against transformers' pipelines."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from e2e.test_pipeline import GAP, SIZES, TEXT, assert_labels, text_model
from helpers.harness import CPU, assert_same
from PIL import Image

import anychip
from anychip.cli import main
from anychip.preprocessing.tokenizer import Tokens


def pipeline(folder, **options):
    return anychip.Pipeline(anychip.load(anychip.compile(folder, targets=CPU, **options)))


def test_tagging_with_fixed_shapes(tmp_path):
    model, tokenizer = text_model(tmp_path, hf.BertForTokenClassification)
    ours = pipeline(tmp_path, shapes={"input_ids": [2, 12]})(TEXT)["tokens"]
    theirs = hf.pipeline("token-classification", model, tokenizer=tokenizer)(TEXT)
    assert_labels([token["labels"][0] for token in ours], theirs, "entity")
    assert [(t["token"], t["start"], t["end"]) for t in ours] == [(t["word"], t["start"], t["end"]) for t in theirs]


def test_filling_a_gap(tmp_path):
    model, tokenizer = text_model(tmp_path, hf.BertForMaskedLM)
    ours, theirs = pipeline(tmp_path), hf.pipeline("fill-mask", model, tokenizer=tokenizer)
    assert_labels(ours(GAP)["tokens"][0]["labels"], theirs(GAP), "token_str")
    with pytest.raises(anychip.InputError, match=r"Put \[MASK\] in the text"):
        ours(TEXT)


def test_a_sentence_transformers_folder_keeps_its_pooling(tmp_path, capsys):
    model, tokenizer = text_model(tmp_path, hf.BertModel)
    steps = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in ("Pooling", "Normalize")]
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 5}')
    (tmp_path / "Pooling").mkdir()
    (tmp_path / "Pooling/config.json").write_text('{"pooling_mode_max_tokens": true, "pooling_mode_cls_token": false}')
    (tmp_path / "config_sentence_transformers.json").write_text('{"prompts": {"query": "The "}}')
    with torch.no_grad():
        expected = model(**tokenizer(TEXT, truncation=True, max_length=5, return_tensors="pt"))[0][0].amax(0)
    anychip.compile(tmp_path, targets=CPU).save(path := str(tmp_path / "model.anychip"))
    for given in ([TEXT], ["skys is", "--prompt-name", "query"], ["is", "--prompt", "The skys "]):
        assert main(["run", path, "--json", "--text", *given]) == 0
        assert_same(torch.tensor(json.loads(capsys.readouterr().out)["embedding"]), expected / expected.norm())


def test_a_strict_compile_stops_at_a_text_that_is_not_read_as_by_transformers(tmp_path, monkeypatch):
    text_model(tmp_path, hf.BertModel)
    right = Tokens.truncated
    monkeypatch.setattr(Tokens, "truncated", lambda tokens, most, *_: right(tokens, most, "left"))
    with pytest.raises(anychip.CompileError, match="would take no texts: for a long"):
        anychip.compile(tmp_path, targets=CPU, strict=True)


def test_classifying_an_image(tmp_path):
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **SIZES)).eval()
    processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    photo, exif = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 81, 4), dtype="u1")), Image.Exif()
    exif[0x112] = 6  # taken with the camera on its side
    photo.save(path := tmp_path / "my cät.png", exif=exif)
    ours, theirs = pipeline(tmp_path), hf.pipeline("image-classification", model, image_processor=processor)
    assert_labels(ours(image=path)["labels"], theirs(str(path)))
    for given, message in [({"image": tmp_path / "config.json"}, "as an image"), ({"text": "a"}, "no tokenizer")]:
        with pytest.raises(anychip.InputError, match=message):
            ours(**given)
