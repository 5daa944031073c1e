"""The server's routes for encoders, with PyTorch in place of compiled code."""

import asyncio
import base64
import threading

import numpy as np
import pytest
import transformers as hf
from e2e.test_pipeline import TEXT, text_model
from helpers.eager_pipelines import EagerModel, prepared
from starlette.testclient import TestClient

import anychip
from anychip.integrations.server import EncoderHandler, Settings, create_app, encoders
from anychip.integrations.server.batching import BatchQueue

TEXTS = [TEXT, "blue", "the cafe is blue " * 3, "sky is the cafe"]


def served(folder, kind, **changes):
    """A function that posts a body, and the same model's pipeline."""
    model = text_model(folder, kind, **changes)[0]
    model.name_or_path = str(folder)
    loaded = EagerModel(model, prepared(model, rows="b"))
    client = TestClient(create_app(EncoderHandler(loaded), Settings(["encoder"])))

    def post(path, status=200, **body):
        answer = client.post(path, json=body)
        assert answer.status_code == status, answer.text
        return answer.json() if status == 200 else answer.json()["error"]["message"]

    return post, anychip.Pipeline(loaded)


@pytest.mark.parametrize("copies", [1, 5])
def test_embeddings_with_fewer_dimensions(tmp_path, copies):
    post, pipeline = served(tmp_path, hf.BertModel)
    wanted = [each["embedding"] for each in pipeline(TEXTS * copies, truncate_dim=5, normalize_embeddings=True)]
    data = post("/v1/embeddings", input=TEXTS * copies, dimensions=5, encoding_format="base64")["data"]
    np.testing.assert_allclose(
        [np.frombuffer(base64.b64decode(x["embedding"]), "<f4") for x in data], wanted, atol=1e-5
    )
    assert "have 16 dimensions" in post("/v1/embeddings", 400, input="blue", dimensions=17)
    assert "does not serve /classify" in post("/classify", 400, input="blue")


def test_a_vector_keeps_its_length_on_request(tmp_path):
    post, pipeline = served(tmp_path, hf.BertModel)
    for normalize in (False, True):
        wanted = pipeline(TEXT, normalize_embeddings=normalize)["embedding"]
        (found,) = post("/v1/embeddings", input=TEXT, normalize=normalize)["data"]
        np.testing.assert_allclose(found["embedding"], wanted, atol=1e-5)


def test_an_input_is_cut_only_on_request(tmp_path):
    post, _ = served(tmp_path, hf.BertModel)
    long = "the " * 20 + "sky " * 30

    def vector(text, **options):
        return pytest.approx(post("/v1/embeddings", input=text, **options)["data"][0]["embedding"], abs=1e-6)

    assert "maximum context length is 40" in post("/v1/embeddings", 400, input=long)
    assert vector(long, truncate_prompt_tokens=-1) == vector("the " * 20 + "sky " * 18).expected
    assert vector(long, truncate_prompt_tokens=4) == vector("the the").expected
    assert vector(long, truncate_prompt_tokens=4, truncation_side="left") == vector("sky sky").expected
    assert vector([5] * 50, truncate_prompt_tokens=3) == vector([5] * 3).expected
    for count in (0, -2, 41):
        assert "truncate_prompt_tokens" in post("/v1/embeddings", 400, input=long, truncate_prompt_tokens=count)


def test_classes(tmp_path):
    post, pipeline = served(tmp_path, hf.BertForSequenceClassification)
    answer = post("/classify", input=TEXTS)
    assert answer.keys() == {"id", "object", "created", "model", "data", "usage"}
    for number, (found, wanted) in enumerate(zip(answer["data"], pipeline(TEXTS), strict=True)):
        scores = {each["label"]: each["score"] for each in wanted["labels"]}
        probs = pytest.approx([scores[name] for name in ("cat", "dög", "eel")], abs=1e-6)
        assert found == {"index": number, "label": next(iter(scores)), "probs": probs, "num_classes": 3}
    logits = post("/classify", input=TEXT, use_activation=False)["data"][0]["probs"]
    assert logits == pytest.approx(pipeline(TEXT)["outputs"]["logits"][0].tolist(), abs=1e-6)
    assert "does not serve /v1/rerank" in post("/v1/rerank", 400, query="sky", documents=TEXTS)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_a_ranking(tmp_path, path):
    post, pipeline = served(tmp_path, hf.BertForSequenceClassification, id2label={0: "score"})
    wanted = [
        {
            "index": x["corpus_id"],
            "document": {"text": x["text"]},
            "relevance_score": pytest.approx(x["score"], abs=1e-6),
        }
        for x in pipeline.rank("sky", TEXTS, return_documents=True)
    ]
    answer = post(path, query="sky", documents=[{"text": TEXTS[0]}, *TEXTS[1:]], top_n=0)
    assert answer["results"] == wanted and answer["usage"]["total_tokens"] == 38
    (best,) = post(path, query="sky", documents=TEXTS, top_n=1, return_documents=False)["results"]
    assert best.keys() == {"index", "relevance_score"} and best["index"] == wanted[0]["index"]


def test_a_request_past_a_limit_is_refused_before_the_model_runs(tmp_path):
    post, pipeline = served(tmp_path, hf.BertForSequenceClassification, id2label={0: "score"})
    assert "up to 2048 inputs" in post("/classify", 400, input=["sky"] * 2049)
    for documents in ([], ["sky"] * 10_001):
        assert "from 1 to 10000" in post("/rerank", 400, query="sky", documents=documents)
    assert "characters" in post("/rerank", 400, query="sky " * 300, documents=["a"] * 9999, truncate_prompt_tokens=-1)
    assert "context length" in post("/rerank", 400, query="sky " * 20, documents=["blue", "sky " * 20])
    assert not pipeline.model.calls
    assert len(post("/rerank", query="sky", documents=["sky"] * 10_000)["results"]) == 10_000


def test_a_result_that_is_not_finite_is_an_error(tmp_path, monkeypatch):
    post, _ = served(tmp_path, hf.BertModel)
    monkeypatch.setattr(encoders.Pooler, "embed", lambda _, texts: np.full((len(texts), 4), np.nan))
    assert "The server failed" in post("/v1/embeddings", 500, input="sky")


def batches_of(*requests, cancel=None):
    """What each request gets if all arrive while the model is busy, and the batches that then run."""
    batches, busy, free = [], threading.Event(), threading.Event()

    def compute(texts):
        busy.set()
        assert free.wait(60)
        batches.append(texts)
        if "!" in texts:
            raise anychip.InputError("No.")
        return [text.upper() for text in texts]

    async def main():
        first = asyncio.ensure_future(queue.results(["first"]))
        await asyncio.to_thread(busy.wait, 60)
        waiting = [asyncio.ensure_future(queue.results(each)) for each in requests]
        await asyncio.sleep(0)
        if cancel is not None:
            waiting[cancel].cancel()
        free.set()
        await first
        return await asyncio.gather(*waiting, return_exceptions=True)

    queue = BatchQueue(compute, max_tokens=4)
    return asyncio.run(main()), batches[1:]


def test_requests_share_a_batch_and_take_turns():
    answers, batches = batches_of(["a", "bb", "c", "d", "e"], ["x"], ["y"])
    assert answers == [["A", "BB", "C", "D", "E"], ["X"], ["Y"]] and batches == [["bb", "x", "y"], ["e", "d", "c", "a"]]


def test_a_request_fails_alone():
    (a, failed, b), batches = batches_of(["a"], ["z", "z", "!"], ["b"])
    assert (a, b) == (["A"], ["B"]) and isinstance(failed, anychip.InputError) and ["z"] not in batches


def test_the_inputs_of_a_client_that_left_do_not_run():
    assert batches_of(["a"], ["gone"] * 9, ["b"], cancel=1)[1] == [["a", "b"]]
