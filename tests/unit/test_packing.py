"""Packed texts get the answers that they have alone, and a model for which that fails is padded."""

import logging

import numpy as np
import pytest
import torch
import transformers as hf
from e2e.test_pipeline import WORDS
from helpers.eager_pipelines import eager_pipeline
from hypothesis import given, settings
from hypothesis import strategies as st

from anychip.core.program import Signature, Symbol, TensorSpec, Tree
from anychip.models.huggingface import packing
from anychip.preprocessing.batches import Batcher
from anychip.preprocessing.packing import FIRSTS, POSITIONS, Packer, as_packed
from anychip.preprocessing.tokenizer import TextSettings, Tokens

SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "initializer_range": 0.3, "max_position_embeddings": 40, "pad_token_id": 0}
MODERN = {"local_attention": 4, "cls_token_id": 2, "sep_token_id": 3, "bos_token_id": 2, "eos_token_id": 3}
TEXTS = ["the sky", "blue", "the skys is blue cafe " * 4, "is [PAD] [UNK] blue", "cafe is the sky", ""]


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(packing, "MIN_PARAMETERS", 0)


def saved(folder, kind, **changes):
    model = kind(kind.config_class(**SIZES | changes)).eval()
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (getattr(model.config, "type_vocab_size", 0) > 1)]
    hf.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}, model_input_names=names).save_pretrained(folder)
    model.name_or_path = str(folder)
    return model


def numbers(answer):
    if "embedding" in answer:
        return answer["embedding"]
    scored = answer.get("labels") or answer.get("answers") or [each["labels"][0] for each in answer["tokens"]]
    return [each["score"] for each in scored]


def assert_as_alone(pipeline, pair=None):
    texts = [text for text in TEXTS if text or pair is None]
    together = pipeline(texts, pair)
    calls = [*pipeline.model.calls]
    for text, answer in zip(texts, together, strict=True):
        np.testing.assert_allclose(numbers(answer), numbers(pipeline(text, pair)), atol=2e-5)
    return calls


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (hf.BertModel, {}),
        (hf.BertForSequenceClassification, {}),
        (hf.BertForTokenClassification, {"attn_implementation": "eager"}),
        (hf.BertForQuestionAnswering, {}),
        (hf.RobertaForSequenceClassification, {}),
        (hf.DistilBertForSequenceClassification, {"hidden_dim": 16}),
        (hf.DebertaV2ForSequenceClassification, {"relative_attention": True, "pooler_hidden_size": 16}),
        (hf.MPNetModel, {}),
        (hf.ModernBertModel, MODERN),
        (hf.T5EncoderModel, {"d_kv": 8, "d_ff": 16}),
        (hf.Qwen3Model, {"num_key_value_heads": 1, "head_dim": 8}),
    ],
)
def test_packed_texts_get_their_own_answers(tmp_path, kind, config):
    pair = "the blue cafe" if "Answering" in kind.__name__ or "Sequence" in kind.__name__ else None
    *padded, packed = assert_as_alone(eager_pipeline(saved(tmp_path, kind, **config), packs=True), pair)
    unnumbered = kind.config_class in (hf.RobertaConfig, hf.MPNetConfig)  # one text has their padding token
    assert [len(call["attention_mask"]) for call in padded] == [1] * unnumbered
    assert len(packed["input_ids"]) < 4 and POSITIONS in packed


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (hf.ConvBertModel, {"embedding_size": 16}),
        (hf.ModernBertForSequenceClassification, MODERN | {"classifier_pooling": "mean"}),
        (hf.Qwen3ForSequenceClassification, {"num_key_value_heads": 1, "head_dim": 8}),
    ],
)
def test_a_model_that_mixes_its_tokens_otherwise_is_not_packed(tmp_path, caplog, kind, config):
    with caplog.at_level(logging.INFO, "anychip"):
        pipeline = eager_pipeline(saved(tmp_path, kind, **config), packs=True)
    assert [*pipeline.model.methods] == ["forward"] and "padded, not packed" in caplog.text
    assert_as_alone(pipeline)


def test_a_leak_that_is_smaller_than_rounding_fails_the_proof(tmp_path, caplog):
    model = saved(tmp_path, hf.BertModel)
    model.embeddings.register_forward_hook(lambda _, __, states: states + 1e-5 * states.roll(1, 1))
    with caplog.at_level(logging.INFO, "anychip"):
        assert [*eager_pipeline(model, packs=True).model.methods] == ["forward"]
    assert "its neighbours" in caplog.text


def signature(names, rows=None, width=None):
    inputs = tuple(TensorSpec(name, "i64", ("b", "n")) for name in names)
    return Signature((), Tree("tensor", 0), inputs, (), symbols=(Symbol("b", 1, rows), Symbol("n", 1, width)))


@settings(max_examples=40, deadline=None)
@given(st.lists(st.integers(1, 50), max_size=80), st.sampled_from([None, 2]))
def test_each_text_is_packed_once_within_the_files_sizes(lengths, rows):
    texts = [Tokens.of_ids([number + 1] * length) for number, length in enumerate(lengths)]
    packer, seen = Packer(TextSettings(), signature(["input_ids", POSITIONS, FIRSTS], rows, 50), 300), []
    for call in packer.calls(texts, range(len(texts))):
        ids, positions = call.arrays["input_ids"], call.arrays[POSITIONS]
        assert ids.size <= 300 and ids.shape[1] <= 50 and len(ids) <= (rows or 300) and not positions[ids == 0].any()
        for first, (number, row, places) in zip(call.arrays[FIRSTS], call.texts, strict=False):
            assert ids[row, places].tolist() == texts[number].ids and ids.flat[first] == number + 1
            assert positions[row, places].tolist() == [*range(lengths[number])]
            seen.append(number)
    assert sorted(seen) == [*range(len(texts))]


def test_little_of_a_call_is_padding():
    lengths = np.random.default_rng(0).gamma(4, 4, 2000).astype(int) + 3
    texts = [Tokens.of_ids([1] * length) for length in lengths]
    packer = Packer(TextSettings(), signature(["input_ids"], width=512), 8192)
    for count, share in [(2000, 0.97), (32, 0.95)]:
        assert lengths[:count].sum() > share * sum(
            x.arrays["input_ids"].size for x in packer.calls(texts, range(count))
        )
    groups = list(Batcher(TextSettings(), signature(["input_ids", "attention_mask"])).groups(texts))
    assert lengths.sum() > 0.9 * sum(lengths[group].max() * len(group) for group in groups) and len(groups) < 40


@torch.no_grad()
def test_a_padded_calibration_call_is_the_same_call_when_packed(tmp_path):
    pipeline = eager_pipeline(saved(tmp_path, hf.BertForSequenceClassification), packs=True)
    plain, packed = pipeline.model.methods.values()
    call = [np.array([[2, 5, 6, 3], [2, 7, 3, 0]]), np.array([[1, 1, 1, 1], [1, 1, 1, 0]]), np.zeros((2, 4), int)]
    calls = (plain, call), (packed, as_packed(call, plain.signature, packed.signature))
    logits = [
        x.run({s.name: array for s, array in zip(x.signature.inputs, its, strict=True)})["logits"] for x, its in calls
    ]
    np.testing.assert_allclose(*logits, atol=1e-5)
