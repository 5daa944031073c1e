"""The text tasks of `Pipeline`, with PyTorch in place of compiled code."""

import json
import logging
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from e2e.test_pipeline import GAP, TEXT, WORDS, assert_labels, text_model
from helpers.eager_pipelines import eager_pipeline, prepared
from helpers.folders import add_pooling, edit
from safetensors.torch import save_file
from torch.nn import functional

import anychip
from anychip.checkpoints.folder_settings import adopted
from anychip.cli import answers
from anychip.generation.outputs import Completion
from anychip.pipelines import inputs
from anychip.pipelines.task import Loaded

TEXTS = [TEXT, "blue", "the cafe is blue " * 3, "sky is the cafe"]
LONG = " ".join(np.random.default_rng(0).choice(["the", "skys", "is", "Blues", "café", "sky", "zebra"], 70))
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))


def made(folder, kind, **changes):
    torch.manual_seed(1)
    model, tokenizer = text_model(folder, kind, **changes)
    model.name_or_path, tokenizer.model_max_length = str(folder), 40
    return model, tokenizer


def test_a_list_gives_a_list_in_its_own_order_from_one_call(tmp_path, monkeypatch):
    model, tokenizer = made(tmp_path, hf.BertForSequenceClassification)
    ours, theirs = eager_pipeline(model), hf.pipeline("text-classification", model, tokenizer=tokenizer, top_k=None)
    for given in (TEXTS, tuple(TEXTS), np.array(TEXTS), iter(TEXTS)):
        for answer, wanted in zip(ours(given), theirs(TEXTS), strict=True):
            assert [*answer] == ["labels"]
            assert_labels(answer["labels"], wanted)
    assert len(ours.model.calls) == 4 and ours([]) == [] and len(ours([TEXT])) == 1
    monkeypatch.setattr(inputs, "_CHUNK_TEXTS", 3)
    for answer, text in zip(ours("blue", TEXTS), TEXTS, strict=True):
        assert_labels(answer["labels"], theirs({"text": "blue", "text_pair": text}))


def test_texts_that_the_model_refuses_together_run_apart(tmp_path):
    def refuse(_, __, given):
        if len(given["input_ids"]) > 1:
            raise anychip.InputError("All rows must have as many end tokens.")

    model, _ = made(tmp_path, hf.BertModel)
    together = embeddings(model)
    model.register_forward_pre_hook(refuse, with_kwargs=True)
    torch.testing.assert_close(embeddings(model), together)


def test_a_list_warns_once_of_the_texts_that_are_cut(tmp_path, caplog):
    eager_pipeline(made(tmp_path, hf.BertModel)[0])([LONG, TEXT, LONG])
    assert [each.message for each in caplog.records] == ["2 of 3 texts are cut to the 40 tokens that the model takes."]


@pytest.mark.parametrize(("level", "asked", "shown"), [("WARNING", None, 0), ("INFO", None, 1), ("WARNING", True, 1)])
def test_progress(tmp_path, monkeypatch, caplog, capsys, level, asked, shown):
    import tqdm

    monkeypatch.setattr(tqdm, "tqdm", lambda *given, delay, bar=tqdm.tqdm, **more: bar(*given, **more))
    pipeline = eager_pipeline(made(tmp_path, hf.BertModel)[0])
    with caplog.at_level(getattr(logging, level), "anychip"):
        pipeline(TEXTS, show_progress_bar=asked)
    assert ("4/4" in capsys.readouterr().err) == bool(shown)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((TEXTS, TEXTS[:2]), {}, "text has 4 and pair has 2"),
        ((["a", None],), {}, "Item 1 of text is None"),
        ((["a", float("nan")],), {}, "not a float"),
        (({"a", "b"},), {}, "not a set"),
        ((TEXT,), {"truncate_dim": 3}, "There is no option 'truncate_dim'"),
        ((TEXT,), {"candidate_labels": ["a"]}, "trained on entailment.*cat, dög, eel"),
    ],
)
def test_a_wrong_call_is_refused(tmp_path, arguments, options, message):
    with pytest.raises(anychip.InputError, match=message):
        eager_pipeline(made(tmp_path, hf.BertForSequenceClassification)[0])(*arguments, **options)


def test_ranking(tmp_path):
    model, tokenizer = made(tmp_path, hf.BertForSequenceClassification, id2label={0: "score"})
    scores = model(**tokenizer(["sky"] * 4, TEXTS, padding=True, return_tensors="pt")).logits[:, 0].sigmoid()
    best = [{"corpus_id": n, "score": pytest.approx(scores[n].item()), "text": TEXTS[n]} for n in scores.topk(3)[1]]
    assert eager_pipeline(model).rank("sky", TEXTS, top_k=3, return_documents=True) == best
    with pytest.raises(anychip.InputError, match="needs a reranker"):
        eager_pipeline(made(tmp_path, hf.BertForSequenceClassification)[0]).rank("sky", TEXTS)


@pytest.mark.parametrize("names", [["contradiction", "neutral", "entailment"], ["ENTAILMENT", "neutral", "no"]])
def test_zero_shot_labels_are_those_of_transformers(tmp_path, names):
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: n for n, name in enumerate(names)}}
    model, tokenizer = made(tmp_path, hf.BertForSequenceClassification, **labels)
    ours, theirs = eager_pipeline(model), hf.pipeline("zero-shot-classification", model, tokenizer=tokenizer)
    for options in (
        {"candidate_labels": ["sky", "blue cafe", "the " * 20], "hypothesis_template": "the sky is {}"},
        {"candidate_labels": "sky, blue,cafe", "multi_label": True},
        {"candidate_labels": ["sky"]},
    ):
        for answer, wanted in zip(ours([TEXT, LONG], **options), theirs([TEXT, LONG], **options), strict=True):
            assert_labels(
                answer["labels"], [{"label": x, "score": y} for x, y in zip(*[*wanted.values()][1:], strict=True)]
            )
    with pytest.raises(anychip.InputError, match=r"must have \{\} once"):
        ours(TEXT, candidate_labels=["sky"], hypothesis_template="It is blue.")


@pytest.mark.parametrize("strategy", [None, "simple", "first", "average", "max"])
def test_entities_are_those_of_transformers_also_in_a_long_text(tmp_path, strategy):
    model, tokenizer = made(tmp_path, hf.BertForTokenClassification, id2label=TAGS)
    texts, pipeline = [*TEXTS, LONG, ""], eager_pipeline(model)
    theirs = hf.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy=strategy or "first", stride=10)(texts)
    for answer, wanted in zip(ours := pipeline(texts, aggregation_strategy=strategy), theirs, strict=True):
        assert answer["entities"] == [each | {"score": pytest.approx(each["score"], rel=1e-4)} for each in wanted]
    whole = tokenizer(LONG, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    assert [(x["start"], x["end"]) for x in ours[-2]["tokens"]] == whole and len(theirs[-2]) > 10


def test_an_entity_ends_where_its_labels_say(tmp_path):
    tags = ["O", "B-PER", "E-PER", "S-PER", "I-PER"]
    model, _ = made(tmp_path, hf.BertForTokenClassification, id2label=dict(enumerate(tags)))
    by_word = torch.tensor([{"the": 1, "sky": 2, "is": 3, "blue": 4}.get(word, 0) for word in WORDS])
    model.forward = lambda input_ids, **_: {"logits": functional.one_hot(by_word[input_ids], 5).float()}
    entities = eager_pipeline(model)("the blue skys is is cafe the sky blue")["entities"]
    assert [each["word"] for each in entities] == ["the blue skys", "is", "is", "the sky", "blue"]


def test_gaps_are_filled_in_a_list(tmp_path):
    model, tokenizer = made(tmp_path, hf.BertForMaskedLM)
    texts, theirs = [GAP, "[MASK]"], hf.pipeline("fill-mask", model, tokenizer=tokenizer)
    for answer, text in zip(eager_pipeline(model)(texts), texts, strict=True):
        assert_labels(answer["tokens"][0]["labels"], theirs(text), "token_str")


def pointing(folder, start, end):
    """A model whose answers start and end at those words, with the logits that they are given."""
    model, _ = made(folder, hf.BertForQuestionAnswering)
    logits = [torch.tensor([each.get(word, -30.0) for word in WORDS]) for each in (start, end)]
    model.forward = lambda input_ids, **_: {"start_logits": logits[0][input_ids], "end_logits": logits[1][input_ids]}
    return eager_pipeline(model)


@pytest.mark.parametrize("before", [0, 31, 33, 34, 35, 200])
def test_an_answer_is_found_wherever_it_is_in_a_long_context(tmp_path, before):
    pipeline = pointing(tmp_path, {"cafe": 0.0, "[CLS]": -9.0}, {"sky": 0.0, "[CLS]": -9.0})
    context = "the " * before + "Café is Skys" + " blue" * 60
    found = pipeline("cafe sky", context)
    assert (found["answer"], found["start"], found["end"]) == ("Café is Skys", 4 * before, 4 * before + 12)
    assert pipeline("cafe sky", context, align_to_words=False)["answer"] == "Café is Sky"
    assert pipeline("cafe sky", context, max_answer_len=2)["score"] < 0.01
    assert max(call["input_ids"].shape[1] for call in pipeline.model.calls) == 40


def test_answers_are_scored_against_no_answer(tmp_path):
    logits = {"cafe": np.log(3.0), "blue": 0.0, "[CLS]": np.log(4.0)}
    pipeline = pointing(tmp_path, logits, logits)
    found = pipeline("sky", "cafe is blue", top_k=3, handle_impossible_answer=True)["answers"]
    scores = {"": 16 / 64, "cafe": 9 / 64, "cafe is blue": 3 / 64}
    assert [(x["answer"], x["score"]) for x in found] == [(text, pytest.approx(x)) for text, x in scores.items()]
    assert [each["answer"] for each in pipeline("sky", ["is cafe", "blue"])] == ["cafe", "blue"]
    for arguments, message in [(("sky",), "Give that as pair"), (("sky", " "), "empty"), ((LONG, "sky"), "no room")]:
        with pytest.raises(anychip.InputError, match=message):
            pipeline(*arguments)


def with_modules(folder, *modules, file="model.safetensors"):
    """Each is a kind, a config and the shapes of its weights. Returns those."""
    add_pooling(folder)
    listed, weights = json.loads((folder / "modules.json").read_text()), []
    for number, (kind, config, shapes) in enumerate(modules, 2):
        listed.append({"type": f"sentence_transformers.models.{kind}", "path": (path := f"{number}_{kind}")})
        edit(folder / path / "config.json", **config)
        weights.append({name: torch.randn(shape) / 3 for name, shape in shapes.items()})
        (save_file if file == "model.safetensors" else torch.save)(weights[-1], folder / path / file)
    (folder / "modules.json").write_text(json.dumps(listed))
    return weights


def dense(outputs=8, **config):
    shapes = {"linear.weight": (outputs, 16)} | ({"linear.bias": (outputs,)} if config.get("bias", True) else {})
    shapes |= {"residual.weight": (outputs, 16)} if config.get("use_residual") and outputs != 16 else {}
    return "Dense", {"in_features": 16, "out_features": outputs, **config}, shapes


def embeddings(model, artifact=None, **options):
    return torch.tensor(np.stack([each["embedding"] for each in eager_pipeline(model, artifact)(TEXTS, **options)]))


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("activation", ["Tanh", "Identity", "GELU", "ReLU", "SiLU", "Sigmoid"])
def test_the_modules_after_the_pooling(tmp_path, file, activation):
    model, _ = made(tmp_path, hf.BertModel)
    x, norm = embeddings(model), ("LayerNorm", {"dimension": 16}, {"norm.weight": (16,), "norm.bias": (16,)})
    first = dense(16, bias=False, use_residual=True, activation_function=f"torch.nn.modules.activation.{activation}")
    unit = ("Normalize", {}, {})
    a, b, _, c, _ = with_modules(tmp_path, first, norm, unit, dense(use_residual=True), unit, file=file)
    x = x + getattr(torch.nn, activation)()(x @ a["linear.weight"].T)
    x = functional.normalize(functional.layer_norm(x, (16,), *b.values()))
    x = functional.normalize((x @ c["linear.weight"].T + c["linear.bias"]).tanh() + x @ c["residual.weight"].T)
    close = partial(torch.testing.assert_close, atol=1e-5, rtol=0)
    close(embeddings(model), x)
    close(embeddings(model, truncate_dim=3), x[:, :3])
    close(embeddings(model, truncate_dim=3, normalize_embeddings=True), functional.normalize(x[:, :3]))


def test_a_dense_module_goes_with_the_weights(tmp_path):
    model, _ = made(tmp_path, hf.BertModel)
    with_modules(tmp_path, dense())
    artifact = prepared(model, rows="b")
    with pytest.raises(anychip.WeightsError, match=r"lack the Dense module.*2_Dense"):
        embeddings(model, artifact.without_weights())
    with_modules(tmp_path, dense())
    assert not embeddings(model, artifact).allclose(other := embeddings(model))
    assert embeddings(model, adopted(artifact, tmp_path)).equal(other)
    edit(tmp_path / "2_Dense/config.json", out_features=9)
    with pytest.raises(anychip.CompileError, match="2_Dense takes"):
        prepared(model)
    with_modules(tmp_path, dense(module_input_name="token_embeddings"))
    with pytest.raises(anychip.ArtifactError, match="Dense module that reads each token"):
        embeddings(model)


def translator(folder, monkeypatch, task=None, **config):
    """A pipeline whose answer is what it gave the `LLM`."""
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=20, d_model=8, d_ff=8, num_layers=1, **config))
    vocabulary = {word: n for n, word in enumerate([*WORDS, "eng_Latn", "deu_Latn", "fra_Latn"])}
    tokenizer = hf.BertTokenizer(vocab=vocabulary, cls_token="eng_Latn", extra_special_tokens=["deu_Latn", "fra_Latn"])
    tokenizer.save_pretrained(folder)
    model.name_or_path = str(folder)
    llm = SimpleNamespace(max_encoder_len=9, generation_config={"max_length": 20})
    llm.generate = lambda prompts, **options: [Completion(each | options, []) for each in prompts]
    monkeypatch.setattr(Loaded, "llm", llm)
    return eager_pipeline(model, prepared(model, task=task))


def test_a_task_gives_its_prefix_and_settings(tmp_path, monkeypatch):
    tasks = {"summarization": {"prefix": "the ", "min_length": 30, "max_length": 200, "num_beams": 4}}
    tasks |= {f"translation_en_to_{code}": {"prefix": word} for code, word in [("de", "is "), ("fr", "blue ")]}
    pipeline = translator(tmp_path, monkeypatch, "summarization", task_specific_params=tasks)
    given = {"prompt_token_ids": [11, 5, 6, 3], "min_tokens": 29, "max_tokens": 199, "num_beams": 4}
    assert pipeline("sky")["text"] == given
    assert pipeline(["sky"], max_new_tokens=5)[0]["text"] == given | {"min_tokens": 5, "max_tokens": 5}
    assert pipeline("sky", task="translation_en_to_fr")["text"] == {"prompt_token_ids": [11, 8, 6, 3]}
    with pytest.raises(anychip.InputError, match="one of translation_en_to_de, translation_en_to_fr, in place"):
        pipeline("sky", task="translation")


def test_languages_and_long_texts(tmp_path, monkeypatch):
    pipeline = translator(tmp_path, monkeypatch)
    given = pipeline("sky", src_lang="deu_Latn", tgt_lang="fra_Latn")["text"]
    assert given == {"prompt_token_ids": [12, 6, 3], "decoder_prompt": [13]}
    assert pipeline("sky " * 9, truncation=True)["text"] == {"prompt_token_ids": [11, *[6] * 7, 3]}
    for options, message in [({}, "11 tokens, and the model takes 9"), ({"tgt_lang": "de"}, "such as .*deu_Latn")]:
        with pytest.raises(anychip.InputError, match=message):
            pipeline("sky " * 9, **options)


def test_an_answer_has_a_limit_even_if_the_model_sets_none(tmp_path, monkeypatch):
    pipeline = translator(tmp_path, monkeypatch)
    Loaded.llm.generation_config = {}
    assert [pipeline("sky", max_tokens=count)["text"]["max_tokens"] for count in (None, 5000)] == [1024, 5000]


def test_a_printed_answer_cannot_control_the_terminal():
    answer = {"answers": [{"answer": "a\x1b[2J\nb", "score": 0.5, "start": 1, "end": 9}]}
    assert list(answers.lines(answer)) == ["0.5000  a\\x1b[2J\\nb  [1:9]"]
