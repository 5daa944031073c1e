"""Each text task gives its reference library's answers on a real checkpoint. Needs sentence-transformers."""

import numpy as np
import pytest
import torch
import transformers as hf
from helpers.on_demand import targets_for

import anychip
from anychip.preprocessing import packing

STORY = (
    "Wolfgang Brandstätter left Siemens in 2011, and opened a bakery in New York City with Maria O'Neill."
    " It sells about four hundred loaves of rye bread a day. On Sundays it stays closed."
)
FILLER = "The river runs slowly past the old mill, and the fields on both banks are green in spring. "
LONG = FILLER * 28 + STORY + " " + FILLER * 9 + "The mill belongs to Hiroshi Tanaka of Osaka."
TEXTS = ["What a fine film.", "Dull, and far too long.", "Die Straße ist grün 🙂", STORY, "Paris", LONG]
QUESTIONS = [
    ("Who left Siemens?", STORY, "Wolfgang Brandstätter", 0.99624),
    ("How many loaves does the bakery sell?", LONG, "four hundred", 0.70838),
    ("Who owns the mill?", LONG, "Hiroshi Tanaka of Osaka", 0.81223),
    ("What colour are the fields?", LONG, "green", 0.61749),
]


@pytest.fixture
def pipeline(device, pytestconfig):
    def make(name, packs=True):
        model = anychip.load(anychip.compile(name, targets=targets_for(pytestconfig, [device]), dtype="f32"), device)
        assert (packing.METHOD in model.methods) == packs
        return anychip.Pipeline(model)

    return make


def near(score):
    return pytest.approx(score, abs=2e-4)


@pytest.mark.parametrize(
    "name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2", "distiluse-base-multilingual-cased-v2", "sentence-t5-base"]
)
def test_embeddings(pipeline, name):
    from sentence_transformers import SentenceTransformer

    name = f"sentence-transformers/{name}"
    ours, theirs = pipeline(name), SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})
    for options in ({}, {"truncate_dim": 64, "normalize_embeddings": True, "prompt": "query: "}):
        found = [each["embedding"] for each in ours(TEXTS, **options)]
        np.testing.assert_allclose(found, theirs.encode(TEXTS, **options), atol=2e-5)


def test_reranking(pipeline):
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Who opened a bakery?"
    wanted = CrossEncoder(name, device="cpu").rank(query, TEXTS, return_documents=True)
    found = pipeline(name).rank(query, TEXTS, return_documents=True)
    assert found == [each | {"score": near(each["score"])} for each in wanted]


def test_classification(pipeline):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    wanted = hf.pipeline("text-classification", name, top_k=None, device="cpu")(TEXTS, truncation=True)
    found = [each["labels"] for each in pipeline(name)(TEXTS)]
    assert found == [[each | {"score": near(each["score"])} for each in labels] for labels in wanted]


def test_entities(pipeline):
    ours, theirs = pipeline(name := "dslim/bert-base-NER"), hf.pipeline("ner", name, device="cpu")
    for strategy in ("simple", "average", "max", None):
        wanted = theirs(TEXTS, aggregation_strategy=strategy or "first", stride=128)
        found = [each["entities"] for each in ours(TEXTS, aggregation_strategy=strategy)]
        assert found == [[each | {"score": near(each["score"])} for each in entities] for entities in wanted]
    assert {"Wolfgang Brandstätter", "New York City", "Osaka"} <= {each["word"] for each in found[-1]}


def test_answers(pipeline):
    """transformers 5 has no such pipeline. The scores are those that transformers 4.57's gave."""
    ours = pipeline("distilbert/distilbert-base-cased-distilled-squad")
    for question, context, answer, score in QUESTIONS:
        found = ours(question, context)
        assert (found["answer"], found["score"]) == (answer, near(score))
        assert context[found["start"] : found["end"]] == answer


@pytest.mark.parametrize("name", ["cross-encoder/nli-MiniLM2-L6-H768", "facebook/bart-large-mnli"])
def test_zero_shot_labels(pipeline, name):
    ours, theirs = pipeline(name, packs="bart" not in name), hf.pipeline("zero-shot-classification", name, device="cpu")
    texts, labels = [*TEXTS[:4], "A text with </s> and <pad> in it."], ["cinema", "food and drink", "travel"]
    for multi_label in (False, True):
        options = {"candidate_labels": labels, "multi_label": multi_label}
        for found, wanted in zip(ours(texts, **options), theirs(texts, **options), strict=True):
            pairs = zip(wanted["labels"], wanted["scores"], strict=True)
            assert found["labels"] == [{"label": label, "score": near(score)} for label, score in pairs]


@pytest.mark.parametrize("task", ["translation_en_to_de", "summarization"])
@torch.no_grad()
def test_translations_and_summaries(pipeline, task):
    name, texts = "google-t5/t5-small", [STORY, FILLER * 2 + STORY]
    model, tokenizer = hf.AutoModelForSeq2SeqLM.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    prefix = (settings := dict(model.config.task_specific_params[task])).pop("prefix")
    made = [model.generate(**tokenizer(prefix + text, return_tensors="pt"), **settings)[0] for text in texts]
    found = [each["text"] for each in pipeline(name, packs=False)(texts, task=task)]
    assert found == tokenizer.batch_decode(made, skip_special_tokens=True)
