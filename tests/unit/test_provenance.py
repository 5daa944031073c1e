"""What a file remembers of its folder: enough to tell another model's, and none of its author's notes."""

from types import SimpleNamespace

import pytest
import transformers as hf
from cases import format1, language_models
from helpers.folders import edit, saved

from anychip import WeightsError
from anychip.artifact import Artifact
from anychip.artifact.manifest import Manifest
from anychip.checkpoints import folder_settings, vetting
from anychip.compiler import assembly
from anychip.core.records import replace
from anychip.errors import ArtifactError
from anychip.frontend.subject import Subject
from anychip.models.huggingface import hub, provenance
from anychip.support import codec

PROCESSOR = "preprocessor_config.json"
OLDER = {"feature_extractor_type": "BitFeatureExtractor", "size": 40, "crop_size": 32}
NEWER = {"image_processor_type": "BitImageProcessorFast", "size": {"shortest_edge": 40, "longest_edge": None}}
NEWER |= {"crop_size": {"height": 32, "width": 32}, "resample": 3, "do_rescale": True, "do_pad": None}


def remembered(folder):
    """A file with nothing but its provenance."""
    subject = Subject("model", hub.load(str(folder), False), (), {"pixel_values": None}, None)
    program = SimpleNamespace(sources={})
    return Artifact(Manifest("model", ""), {}).with_metadata(provenance=provenance.of(subject, program))


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("vit"), hf.ViTModel, image_size=32)
    notes = {"command": "train.py --data=/home/me/photos", "mixture": {"/home/me/more": 0.5}}
    edit(folder / "config.json", **notes, hub_token="secret")
    edit(folder / PROCESSOR, **OLDER, **notes, image_processor_type="BitImageProcessor")
    return remembered(folder)


def test_notes_are_not_kept(vit):
    text = codec.encode(vit.manifest.metadata).decode()
    assert "hidden_act" in text and "/home/me" not in text and "secret" not in text


@pytest.mark.parametrize("settings", [OLDER, NEWER])
def test_an_image_processor_may_be_spelled_otherwise(vit, tmp_path, settings):
    edit(tmp_path / PROCESSOR, **settings)
    folder_settings.require_steps(folder_settings.adopted(vit, tmp_path))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"do_rescale": False}, "do_rescale is False, and was True"),
        ({"resample": 0}, "resample is 0, and was 3"),
        ({"image_mean": [0.5, 0.5, 0.5]}, "image_mean"),
        ({"crop_size": ...}, "crop_size"),
        ({"size": {"height": 40, "width": 40}}, "size"),
        ({"image_processor_type": "ConvNextImageProcessor"}, "kind"),
    ],
)
def test_another_image_processor_is_told_even_by_what_one_side_leaves_out(vit, tmp_path, changes, words):
    edit(tmp_path / PROCESSOR, **NEWER | changes)
    with pytest.raises(WeightsError, match=words):
        folder_settings.require_steps(folder_settings.adopted(vit, tmp_path))


def test_a_dropout_that_works_in_eval_mode_is_compared(tmp_path):
    saved(tmp_path, hf.EsmModel, token_dropout=True, pad_token_id=1, mask_token_id=2)
    artifact = remembered(tmp_path)
    edit(tmp_path / "config.json", hidden_dropout_prob=0.3)
    vetting.check_folder(artifact, tmp_path)
    edit(tmp_path / "config.json", token_dropout=False)
    with pytest.raises(WeightsError, match="token_dropout is False"):
        vetting.check_folder(artifact, tmp_path)


def test_another_sentencepiece_model_is_another_tokenizer(tmp_path):
    saved(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"some pieces")
    artifact = assembly.with_tokenizer(remembered(tmp_path), language_models.tokenizer().backend_tokenizer)
    folder_settings.require_tokenizer(folder_settings.adopted(artifact, tmp_path))
    (tmp_path / "tokenizer.model").write_bytes(b"other pieces")
    with pytest.raises(WeightsError, match="gives other tokens"):
        folder_settings.require_tokenizer(folder_settings.adopted(artifact, tmp_path))


def test_a_tokenizer_saved_with_a_byte_order_mark_is_the_same_tokenizer(tmp_path):
    saved(tmp_path)
    backend = language_models.tokenizer().backend_tokenizer
    artifact = assembly.with_tokenizer(remembered(tmp_path), backend)
    (tmp_path / "tokenizer.json").write_text(backend.to_str(pretty=True), "utf-8-sig", newline="\r\n")
    folder_settings.require_tokenizer(folder_settings.adopted(artifact, tmp_path))
    (tmp_path / "tokenizer.json").write_text(backend.to_str(), "utf-16")
    with pytest.raises(WeightsError, match=r"tokenizer\.json is not UTF-8"):
        folder_settings.adopted(artifact, tmp_path)


@pytest.mark.parametrize(
    ("part", "changes"),
    [
        ("text", {"padding_side": "up"}),
        ("text", {"max_length": 0}),
        ("pooling", {"modes": ()}),
        ("head", {"labels": 1}),
    ],
)
def test_impossible_metadata_is_found_when_the_file_is_opened(tmp_path, part, changes):
    artifact = Artifact.open(format1.path("text"))
    artifact.with_metadata(**{part: replace(getattr(artifact.manifest.metadata, part), **changes)}).save(tmp_path / "a")
    with pytest.raises(ArtifactError, match=rf"is damaged.*metadata\.{part}\.{next(iter(changes))}"):
        Artifact.open(tmp_path / "a")
