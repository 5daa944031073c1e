"""What a folder says about its inputs reaches the file, and the compile's probes catch a fault on the way.

No code is compiled: a file's preprocessing needs only its signature.
"""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from cases import language_models
from helpers.eager_pipelines import eager_pipeline, prepared
from PIL import Image
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import anychip
from anychip.artifact import migrations
from anychip.artifact.metadata import Head, Metadata
from anychip.artifact.tokenizer import read_tokenizer
from anychip.compiler import assembly
from anychip.compiler import preprocessing as preparing
from anychip.core.records import replace
from anychip.frontend.subject import Subject
from anychip.models.huggingface import metadata, preprocessing
from anychip.pipelines.images import image_inputs
from anychip.pipelines.inputs import Inputs
from anychip.pipelines.pooling import Pooler
from anychip.preprocessing import chat, images, token_calls, tokenizer
from anychip.support import codec

SIZES = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.3, "intermediate_size": 16}
TEXT, LIMIT = "The Sky Is Blue", {"model_max_length": 64}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype="u1")).resize((40, 30))
GREY = np.asarray(PHOTO.convert("L"))


def saved(folder, kind=hf.BertModel, config=None, **settings):
    model = kind(kind.config_class(**SIZES | (config or {}))).eval()
    model.config.save_pretrained(folder)
    words = language_models.tokenizer()
    hf.PreTrainedTokenizerFast(
        tokenizer_object=words.backend_tokenizer, bos_token="<s>", eos_token="</s>", **{"pad_token": "</s>"} | settings
    ).save_pretrained(folder)
    model.name_or_path = str(folder)
    return model


def as_sentences(folder, pooling=None, transformer=None, whole=None, more=()):
    kinds = {"Transformer": "", "Pooling": "pool", **dict.fromkeys(more, "more")}
    steps = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()]
    (folder / "pool").mkdir()
    files = {"modules.json": steps, "pool/config.json": pooling or {}, "sentence_bert_config.json": transformer or {}}
    for name, content in (files | {"config_sentence_transformers.json": whole or {}}).items():
        (folder / name).write_text(json.dumps(content))


def answer(model, artifact, text=TEXT, **options):
    found = eager_pipeline(model, artifact, 9)(text, **options)
    return found | found["outputs"]


@torch.no_grad()
def eager(model, text=TEXT, keep=slice(None)):
    return model(torch.tensor([language_models.tokenizer().encode(text)[keep]]))[0][0].numpy()


def with_processor(folder, kind="ViT", **settings):
    getattr(hf, f"{kind}ImageProcessorPil")(**settings).save_pretrained(folder)
    (module := torch.nn.Module()).name_or_path = str(folder)
    return module


def changing(patch, module, name, **changes):
    right = getattr(module, name)
    patch.setattr(module, name, lambda *given: replace(right(*given), **changes))


def wrong_normalizer(patch):
    def stored(artifact, backend, right=assembly.with_tokenizer):
        copy = type(backend).from_str(backend.to_str())
        copy.normalizer = normalizers.NFKC()
        return right(artifact, copy)

    patch.setattr(assembly, "with_tokenizer", stored)


def cuts_the_second_text(patch):
    right = tokenizer.Tokens.truncated
    patch.setattr(
        tokenizer.Tokens,
        "truncated",
        lambda self, most, side, _=None: (
            self.only(range(min(most, len(self)))) if self.places(1) else right(self, most, side)
        ),
    )


def drops_continuing(patch):
    right = chat.Templates.render
    patch.setattr(chat.Templates, "render", lambda *given: right(*given[:2], given[2] | {"continue_final_message": 0}))


def setting(**changes):
    return lambda patch: changing(patch, preprocessing, "text_settings", **changes)


def step(**changes):
    return lambda patch: changing(patch, metadata, "image_steps", **changes)


FAULTS = {
    "split_special_tokens": ("texts", setting(split_special_tokens=True)),
    "normalizer": ("texts", wrong_normalizer),
    "length": ("texts", setting(max_length=63)),
    "truncation_side": ("texts", setting(truncation_side="left")),
    "padding_side": ("texts", setting(padding_side="left")),
    "pad_id": ("texts", setting(pad_id=0)),
    "token_types": ("texts", setting(token_types=True)),
    "unmasked_padding": ("texts", setting(mask_padding=False)),
    "pair_truncation": ("pairs", cuts_the_second_text),
    "template_tojson": ("chats", lambda patch: patch.setattr(chat, "_to_json", json.dumps)),
    "template_special_tokens": ("chats", lambda patch: patch.setattr(preprocessing, "special_tokens", lambda _: {})),
    "template_argument": ("chats", drops_continuing),
    "image_filter": ("images", step(resample=0)),
    "image_mean": ("images", step(mean=(0.485, 0.5, 0.5))),
    "image_deviation": ("images", step(deviation=(0.5, 0.5, 0.501))),
    "image_orientation": ("images", lambda patch: patch.setattr(images, "read_image", Image.Image.convert)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, monkeypatch, fault):
    kind, plant = FAULTS[fault]
    template = language_models.TEMPLATE + "{{ tools | tojson }}"
    model = with_processor(tmp_path) if kind == "images" else saved(tmp_path, chat_template=template, **LIMIT)
    assert not prepared(model, strict=True).manifest.metadata.text.refusals
    plant(monkeypatch)
    with pytest.raises(anychip.CompileError, match=f"would take no {kind}: .*transformers"):
        prepared(model, strict=True)
    inputs = Inputs(artifact := prepared(model))
    assert [*inputs.settings.refusals] == [kind]
    with pytest.raises(anychip.InputError, match=f"takes no {kind}: .*transformers"):
        image_inputs(artifact, PHOTO) if kind == "images" else inputs.of_text("a", "b", "")
        inputs.settings.require(kind)


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True, "truncation_side": "left", "padding_side": "left"},
        {"add_bos_token": True, "add_eos_token": True, "model_input_names": ["input_ids", "token_type_ids"]},
        {"pad_token": None},
    ],
)
def test_a_tokenizers_settings_are_honoured(tmp_path, settings):
    artifact = prepared(saved(tmp_path, model_max_length=21, **settings), strict=True)
    theirs = hf.AutoTokenizer.from_pretrained(tmp_path)
    for text, pair in [("a</s>b", None), ("x", ""), ("xyz" * 9, None), ("xyz" * 9, "vw" * 7), ("vw" * 6, "xyz" * 4)]:
        assert Inputs(artifact).of_text(text, pair, "")[0]["input_ids"].tolist() == [
            theirs.encode(text, pair, truncation=True)
        ]


@pytest.mark.parametrize(
    ("kind", "config", "settings"),
    [
        (hf.LlamaForSequenceClassification, {"pad_token_id": 1}, {}),
        (hf.LlamaForSequenceClassification, {"pad_token_id": 1}, {"padding_side": "left"}),
        (hf.LlamaForSequenceClassification, {"pad_token_id": 299}, {}),
        (hf.LlamaForSequenceClassification, {"pad_token_id": None}, {}),
        (hf.BertForSequenceClassification, {}, {"padding_side": "left"}),
        (hf.BertForSequenceClassification, {}, {"pad_token": None}),
        (hf.BertForSequenceClassification, {}, {"model_input_names": ["input_ids"]}),
    ],
)
def test_padding_changes_no_answer(tmp_path, kind, config, settings):
    model = saved(tmp_path, kind, config, **settings)
    assert np.allclose(answer(model, prepared(model, 30))["logits"][0], eager(model), atol=1e-5)


def test_a_model_that_reads_its_padding_gets_it_as_from_its_tokenizer(tmp_path):
    model = saved(tmp_path, hf.SiglipTextModel, model_input_names=["input_ids"])
    padded = hf.AutoTokenizer.from_pretrained(tmp_path)(TEXT, padding="max_length", max_length=30, return_tensors="pt")
    found = answer(model, prepared(model, 30, strict=True))["pooler_output"]
    assert np.allclose(found, model(**padded).pooler_output.detach(), atol=1e-5)


def test_a_model_that_cannot_be_padded_refuses_a_short_text(tmp_path):
    model = saved(tmp_path, hf.GPT2ForSequenceClassification, pad_token=None)
    with pytest.raises(anychip.InputError, match="no padding token"):
        answer(model, prepared(model, 30))


def test_a_vocabulary_with_no_token_for_unknown_words_takes_the_words_that_it_has(tmp_path):
    model, words = saved(tmp_path), Tokenizer(models.WordLevel({"pad": 0, "red": 1, "sky": 2}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", model_max_length=9).save_pretrained(tmp_path)
    inputs = Inputs(prepared(model, 3, strict=True))
    assert inputs.of_text("red sky", None, "")[0]["input_ids"].tolist() == [[1, 2, 0]]
    with pytest.raises(anychip.InputError, match="cannot read this text"):
        inputs.of_text("blue sky", None, "")


def test_the_next_token_follows_the_texts_end(tmp_path):
    model = saved(tmp_path, hf.LlamaForCausalLM, padding_side="left")
    best = answer(model, artifact := prepared(model, 30))["labels"][0]
    assert best["score"] == pytest.approx(torch.tensor(eager(model)[-1]).softmax(0).max().item(), rel=1e-4)
    with pytest.raises(anychip.InputError, match="would lose its end"):
        answer(model, artifact, TEXT * 9)


def test_positions_that_start_after_the_padding_id_are_fewer(tmp_path):
    model = saved(tmp_path, hf.RobertaModel, {"max_position_embeddings": 20})
    assert np.allclose(answer(model, prepared(model), "x" * 40)["embedding"], eager(model, "x" * 18).mean(0), atol=1e-5)


def test_prompts_and_case_are_as_in_sentence_transformers(tmp_path):
    model, prompts = saved(tmp_path, model_max_length=4), {"query": "Q: ", "passage": "P: ", "none": None}
    whole = {"prompts": prompts, "default_prompt_name": "query"}
    as_sentences(tmp_path, transformer={"do_lower_case": True, "max_seq_length": 9}, whole=whole)
    artifact = prepared(model, strict=True)
    for given, prompt in [
        ({}, "q: "),
        ({"prompt_name": "passage"}, "p: "),
        ({"prompt_name": "none"}, ""),
        ({"prompt": "X"}, "x"),
    ]:
        expected = eager(model, prompt + TEXT.lower(), slice(9)).mean(0)
        assert np.allclose(answer(model, artifact, **given)["embedding"], expected, atol=1e-5)
    with pytest.raises(anychip.InputError, match="It has query, passage, none"):
        answer(model, artifact, prompt_name="question")
    words = preprocessing.tokenizer(Subject("model", model, (), {}))
    windows = token_calls("XYZ" * 5, words, artifact.main.signature)
    assert [words.backend.decode(each["input_ids"][0]) for each in windows] == ["q: xyzxyz"] * 2 + ["q: xyz"]


@pytest.mark.parametrize(
    ("pooling", "whole", "expected"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, {}, lambda x: np.r_[x[0], x.mean(0)]),
        ({"pooling_mode": ["lasttoken", "max"]}, {"truncate_dim": 20}, lambda x: np.r_[x[-1], x.max(0)][:20]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, {}, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"include_prompt": False}, {}, lambda x: x[2:].mean(0)),
        ({"include_prompt": False, "pooling_mode": "weightedmean"}, {}, lambda x: (3 * x[2] + 4 * x[3]) / 7),
    ],
)
def test_pooling_is_as_in_sentence_transformers(tmp_path, pooling, whole, expected):
    model = saved(tmp_path)
    as_sentences(tmp_path, pooling, whole=whole | {"prompts": {"query": "Q:"}, "default_prompt_name": "query"})
    assert np.allclose(answer(model, prepared(model, 9), "xy")["embedding"], expected(eager(model, "Q:xy")), atol=1e-5)


@pytest.mark.parametrize(("similarity", "length"), [(None, 1), ("cosine", 1), ("dot", 5), ("euclidean", 5)])
def test_a_vector_keeps_its_length_if_the_folders_similarity_reads_it(tmp_path, similarity, length):
    model = saved(tmp_path)
    as_sentences(tmp_path, whole={"similarity_fn_name": similarity})
    pooler = Pooler(artifact := prepared(model), Inputs(artifact))
    assert np.linalg.norm(pooler.scaled(np.array([3.0, 4.0]))) == pytest.approx(length)


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ({"more": ["LSTM"]}, "a LSTM module"),
        ({"pooling": {"pooling_mode": "median"}}, "median"),
        ({"transformer": {"processing_kwargs": {"text": {"max_length": 3}}}}, "processing_kwargs"),
        ({"transformer": {"modality_config": {"message": {}}}}, "chat template"),
        ({"whole": {"default_prompt_name": "query"}}, "no such prompt"),
    ],
)
def test_what_a_folder_asks_in_vain_is_named(tmp_path, folder, words):
    model = saved(tmp_path)
    as_sentences(tmp_path, **folder)
    with pytest.raises(anychip.AnychipError, match=words):
        answer(model, prepared(model))


@pytest.mark.parametrize("name", ["tokenizer.json", "modules.json", "pool/config.json", "sentence_bert_config.json"])
def test_a_damaged_file_stops_the_compile(tmp_path, name):
    model = saved(tmp_path)
    as_sentences(tmp_path)
    (tmp_path / name).write_text('{"cut": ')
    with pytest.raises(anychip.CompileError, match="Cannot read"):
        prepared(model)


@pytest.mark.parametrize(
    ("config", "function"),
    [
        ({"num_labels": 1}, torch.sigmoid),
        ({"num_labels": 1, "problem_type": "regression"}, torch.clone),
        ({"problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, torch.clone),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}, torch.tanh),
        ({"sentence_transformers": {"version": "5.0"}}, torch.clone),
    ],
)
def test_scores_are_by_the_folders_function(tmp_path, config, function):
    model = saved(tmp_path, hf.BertForSequenceClassification, config)
    scores = [each["score"] for each in answer(model, prepared(model))["labels"]]
    assert scores == pytest.approx(sorted(function(torch.tensor(eager(model))).tolist(), reverse=True), abs=1e-5)


def test_a_setting_that_no_file_could_hold_is_refused_by_the_compile():
    with pytest.raises(anychip.CompileError, match=r"impossible setting.*max_length"):
        preparing._checked(tokenizer.TextSettings(max_length=-1), Subject("model", None, (), {}))


def migrated_metadata(notes):
    return codec.convert(Metadata, migrations._metadata(notes))


def test_the_labels_and_image_steps_of_format_1_are_kept():
    image = '{"size":[8],"resample":3,"crop":[6,4],"scale":0.5,"mean":[0.25],"deviation":[2.0]}'
    notes = {"task": "tag", "scores": "raw", "labels": '{"0": "é", "7": "b"}', "mask": "<m>", "token_types": "true"}
    found = migrated_metadata(notes | {"image": image})
    assert found.head == Head("tag", {0: "é", 7: "b"}, "raw", "<m>") and found.text.token_types
    assert found.image == images.ImageTransform((8,), 3, (6, 4), 0.5, (0.25,), (2.0,))


def test_the_metadata_of_format_1_still_reads_texts(tmp_path):
    notes = {"longest": "12", "truncate": "5", "pooling": "cls", "normalize": "true"}
    artifact = prepared(model := saved(tmp_path), 8).with_manifest(metadata=migrated_metadata(notes))
    expected = eager(model, keep=slice(5))[0]
    assert np.allclose(answer(model, artifact)["embedding"], expected / np.linalg.norm(expected), atol=1e-5)
    assert read_tokenizer(artifact).encode(TEXT) == language_models.tokenizer().encode(TEXT)


@pytest.mark.parametrize(
    ("kind", "settings", "kept"),
    [
        *((kind, {}, True) for kind in ("ViT", "CLIP", "Bit", "MobileNetV2")),
        ("Detr", {"size": {"shortest_edge": 48, "longest_edge": 80}}, True),
        *((kind, {"size": {"shortest_edge": 50, "longest_edge": 80}}, True) for kind in ("Yolos", "Mask2Former")),
        ("MobileViT", {}, True),
        ("EfficientNet", {}, False),
    ],
)
def test_a_processor_is_kept_only_if_we_give_its_pixels(tmp_path, kind, settings, kept):
    artifact = prepared(with_processor(tmp_path, kind, **settings))
    found = artifact.manifest.metadata
    assert (found.image is not None, "images" not in found.text.refusals) == (kept, kept)


def test_timms_crop_rounds_its_margin_as_torchvision_does():
    config = {"input_size": (3, 30, 30), "crop_pct": 1.0, "crop_mode": "center", "interpolation": "bicubic"}
    steps = metadata.image_steps(SimpleNamespace(data_config=config | {"mean": [0.5], "std": [0.25]}), "L")
    for width, left in [(31, 0), (33, 2), (35, 2)]:
        expected = (GREY[:, left : left + 30] / 255 - 0.5) / 0.25
        assert np.allclose(steps.apply(Image.fromarray(GREY[:, :width]))[0], expected, atol=1e-6)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("opened", [False, True])
def test_a_photo_is_turned_upright_once(tmp_path, suffix, opened):
    (exif := Image.Exif())[0x112] = 6
    PHOTO.rotate(90, expand=True).save(path := tmp_path / f"photo.{suffix}", exif=exif, quality=100)
    with Image.open(path) as image:
        for _ in range(2):
            assert np.abs(np.asarray(images.read_image(image if opened else path), int) - PHOTO).mean() < 6


@pytest.mark.parametrize(
    "values",
    [GREY.astype("u2") * 257, GREY.astype(">u2"), GREY.astype("i4"), GREY.astype("i4") * 257, GREY / np.float32(255)],
)
def test_a_deep_image_is_read_as_the_same_picture(tmp_path, values):
    Image.fromarray(values).save(path := tmp_path / "deep.tiff")
    assert np.array_equal(images.read_image(path, "L"), GREY)


@pytest.mark.parametrize("mode", ["P", "RGBA", "LA", "CMYK", "1", "YCbCr"])
def test_other_modes_are_read_as_by_transformers(mode):
    image = PHOTO.convert(mode)
    assert np.array_equal(images.read_image(image), hf.image_utils.load_image(image))


def test_an_image_that_cannot_be_read_is_an_input_error(tmp_path):
    PHOTO.save(path := tmp_path / "half.png")
    path.write_bytes(path.read_bytes()[:900])
    deep = [Image.fromarray(GREY * np.float32(scale)) for scale in (0.01, -1, np.nan, 16)]
    with Image.open(path) as half:
        for image in (path, half, Image.new("RGB", (0, 4)), *deep):
            with pytest.raises(anychip.InputError, match="as an image"):
                images.read_image(image)


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_spaces_are_cleaned_up_where_transformers_does(tmp_path, kind):
    model = saved(tmp_path, clean_up_tokenization_spaces=True)
    if kind == "unigram":
        core = Tokenizer(models.Unigram([("<unk>", 0), ("a", -1), (" ", -1), (".", -1)], 0))
        core.decoder = decoders.Fuse()
        hf.PreTrainedTokenizerFast(tokenizer_object=core, clean_up_tokenization_spaces=True).save_pretrained(tmp_path)
    theirs = hf.AutoTokenizer.from_pretrained(tmp_path)
    cleans = " ." not in theirs.decode(theirs.encode("a ."))
    assert prepared(model).manifest.metadata.text.clean_up_spaces == cleans == (kind == "unigram")
