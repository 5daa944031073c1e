"""A file takes a text or an image, and answers as transformers does."""

import json

import pytest
import transformers as hf
from helpers.harness import CPU

import anychip
from anychip.cli import main

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "sky", "is", "blue", "##s", "cafe"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SIZES |= {"initializer_range": 0.3, "id2label": dict(enumerate(["cat", "dög", "eel"]))}
TEXT, GAP = "The skys is blue", "the [MASK] is blue"


def text_model(folder, kind, **changes):
    model = kind(hf.BertConfig(**SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 40} | changes)).eval()
    tokenizer = hf.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def assert_labels(ours, theirs, name="label"):
    assert [each["label"] for each in ours] == [each[name] for each in theirs]
    assert [each["score"] for each in ours] == pytest.approx([each["score"] for each in theirs], rel=1e-3)


def test_classifying_a_pair_from_the_command_line(tmp_path, capsys):
    model, tokenizer = text_model(tmp_path, hf.BertForSequenceClassification)
    anychip.compile(tmp_path, targets=CPU).save(path := str(tmp_path / "model.anychip"))
    theirs = hf.pipeline("text-classification", model, tokenizer=tokenizer, top_k=None)
    assert main(["run", path, "--text", TEXT, "--pair", "Café", "--json"]) == 0
    assert_labels(json.loads(capsys.readouterr().out)["labels"], theirs({"text": TEXT, "text_pair": "Café"}))
    best = theirs([TEXT * 30], truncation=True, max_length=40)[0][0]
    assert main(["run", path, "--text", TEXT * 30, "--top", "1"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{best['score']:.4f}  {best['label']}\n" and "cut to the 40 tokens" in printed.err
    for arguments, message in [(["--image", path], "no image processor"), (["--pair", "a"], "Give a text")]:
        assert main(["run", path, *arguments]) == 2 and message in capsys.readouterr().err
