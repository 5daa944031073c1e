"""Boxes, masks and labels of photos, against transformers' pipelines. PyTorch stands in for the compiled code."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from cases import language_models
from cases import media_models as media
from PIL import ExifTags, Image, ImageOps

import anychip
from anychip import models
from anychip.cli import answers, main
from anychip.models.huggingface import hub
from anychip.models.huggingface.preprocessing import UnsupportedError
from anychip.models.huggingface.regions import region_settings
from anychip.preprocessing.regions import Detector, Segmenter

PHOTO, EDGES = media.photo(), {"size": {"shortest_edge": 64, "longest_edge": 100}}


def both(folder, task, model, processor, **more):
    """Our pipeline and transformers'."""
    media.saved(folder, model, processor, *more.values())
    return media.eager(model), hf.pipeline(task, model, image_processor=processor, device="cpu", **more)


@pytest.fixture(scope="module")
def detectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detr")
    return both(folder, "object-detection", media.detr(), hf.DetrImageProcessorPil(**EDGES))


@pytest.fixture(scope="module")
def segmenters(tmp_path_factory):
    processor = hf.SegformerImageProcessorPil(size={"height": 64, "width": 96})
    return both(tmp_path_factory.mktemp("segformer"), "image-segmentation", media.segformer(), processor)


def assert_same(found, expected):
    assert expected and [each["label"] for each in found] == [each["label"] for each in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["score"] == pytest.approx(theirs["score"], abs=1e-4) and ours.get("box") == theirs.get("box")
        if "mask" in theirs:
            assert ours["mask"].mode == "L" and np.mean(np.asarray(ours["mask"]) != theirs["mask"]) < 1e-3


@pytest.mark.parametrize("size", [(90, 70), (40, 77), (300, 110)])
def test_boxes_are_transformers(detectors, size):
    ours, theirs = detectors
    photo = media.photo(*size)
    every = sorted(each["score"] for each in theirs(photo, threshold=0))
    threshold = (every[3] + every[4]) / 2
    assert_same(ours(image=photo, threshold=threshold)["boxes"], theirs(photo, threshold=threshold))


def test_boxes_are_in_the_pixels_of_the_upright_photo(detectors, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    PHOTO.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    PHOTO.convert("CMYK").save(tmp_path / "cmyk.tiff")
    ImageOps.invert(PHOTO).save(tmp_path / "other.png")
    *alike, other = detectors[0](
        image=[PHOTO, *sorted(tmp_path.iterdir(), key=lambda x: x.stem == "other")], threshold=0
    )
    assert alike[0] == alike[1] == alike[2] != other and [*other] == ["boxes"]


@pytest.mark.parametrize("size", [(90, 70), (11, 9)])
def test_semantic_masks_are_transformers(segmenters, size):
    ours, theirs = segmenters
    assert_same(found := ours(image=media.photo(*size))["masks"], theirs(media.photo(*size)))
    assert len(found) > 1
    with pytest.raises(anychip.InputError, match="only subtask"):
        ours(image=PHOTO, subtask="panoptic")


def test_panoptic_masks_are_transformers(tmp_path):
    model, random = media.detr(hf.DetrForSegmentation), torch.Generator().manual_seed(0)
    made = {"logits": torch.randn(1, 9, 5, generator=random), "pred_masks": torch.randn(1, 9, 7, 9, generator=random)}
    ours, theirs = both(tmp_path, "image-segmentation", model, hf.DetrImageProcessorPil(**EDGES))
    model.register_forward_hook(lambda *given: type(given[-1])(**{name: 4 * x for name, x in made.items()}))
    for options in ({}, {"subtask": "semantic"}, {"threshold": 0.5, "overlap_mask_area_threshold": 0.3}):
        assert_same(ours(image=PHOTO, **options)["masks"], theirs(PHOTO, **options))
    assert ours(image=PHOTO, threshold=1)["masks"] == []


@pytest.mark.parametrize(
    ("kind", "outputs", "expected"),
    [
        ("Yolos", "logits pred_boxes", Detector("softmax")),
        ("RTDetr", "logits pred_boxes", Detector("sigmoid")),
        ("DeformableDetr", "logits pred_boxes", Detector("sigmoid", 100)),
        ("ConditionalDetr", "logits pred_boxes", Detector("sigmoid", 100)),
        ("Beit", "logits", Segmenter("logits")),
        ("MobileViT", "logits", Segmenter("logits")),
        (
            "MaskFormer",
            "class_queries_logits masks_queries_logits",
            Segmenter("class_queries_logits", "masks_queries_logits"),
        ),
        (
            "Mask2Former",
            "class_queries_logits masks_queries_logits",
            Segmenter("class_queries_logits", "masks_queries_logits", 384),
        ),
    ],
)
def test_each_processors_way_is_found(kind, outputs, expected):
    task = "detect" if isinstance(expected, Detector) else "segment"
    found = region_settings(getattr(hf, f"{kind}ImageProcessorPil")(), task, {*outputs.split()})
    assert [*found.values()] == [expected]


def test_a_processor_with_another_way_is_not_imitated():
    def shifted(*given):
        (found,) = hf.DetrImageProcessorPil().post_process_object_detection(*given)
        return [found | {"boxes": found["boxes"] + 0.5}]

    with pytest.raises(UnsupportedError, match="finds boxes"):
        region_settings(SimpleNamespace(post_process_object_detection=shifted), "detect", {"logits", "pred_boxes"})


def test_a_picture_shows_the_boxes_or_the_masks(detectors, segmenters):
    photo = media.photo(400, 300)
    before = np.array(photo)
    found = detectors[0](image=photo, threshold=0, picture=True)
    changed, box = (np.asarray(found["picture"]) != before).any(2), found["boxes"][0]["box"]
    assert changed[box["ymax"], box["xmin"] : box["xmax"]].all() and changed.mean() < 0.3
    assert (np.asarray(segmenters[0](image=photo, picture=True)["picture"]) != before).any(2).mean() > 0.99
    assert np.array_equal(photo, before)


def test_the_command_prints_boxes_and_masks(detectors, segmenters, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    PHOTO.save("photo.png")

    def run(pipeline, *arguments):
        monkeypatch.setattr(anychip.Artifact, "open", lambda _: pipeline.model.artifact)
        monkeypatch.setattr("anychip.cli.options.load_model", lambda *_: pipeline.model)
        return main(["run", "model.anychip", "--image", "photo.png", *arguments]), *capsys.readouterr()

    box = detectors[0](image=PHOTO, threshold=0)["boxes"][0]
    code, out, _ = run(detectors[0], "--threshold", "0", "--picture", "out.png")
    assert code == 0 and out.startswith(f"{box['score']:.4f}  {box['label']}  {[*box['box'].values()]}\n")
    assert Image.open("out.png").size == PHOTO.size
    assert "it is the input" in run(detectors[0], "--picture", "photo.png")[2]
    masks = segmenters[0](image=PHOTO)["masks"]
    for shown, mask in zip(json.loads(run(segmenters[0], "--json")[1])["masks"], masks, strict=True):
        counts, size = shown["mask"]["counts"], shown["mask"]["size"]
        assert np.array_equal(
            np.repeat(np.arange(len(counts)) % 2 * 255, counts).reshape(size, order="F"), mask["mask"]
        )
    assert [*answers.lines({"masks": masks[:1]})] == [
        f"{masks[0]['label']}  {np.mean(masks[0]['mask']) / 255:.1%} of the image"
    ]


def test_a_list_of_photos_shares_calls(tmp_path):
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=32, initializer_range=0.3, **media.LAYERS))
    ours, theirs = both(tmp_path, "image-classification", model, hf.ViTImageProcessorPil(size=32))
    photos = [media.photo(40 + n, 30, n) for n in range(35)]
    for found, expected in zip(ours(image=photos), theirs(photos), strict=True):
        assert_same(found["labels"], expected)
    assert [len(call["pixel_values"]) for call in ours.model.calls] == [32, 3] and ours(image=[]) == []


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_zero_shot_labels_are_transformers(tmp_path, kind):
    torch.manual_seed(0)
    text = media.LAYERS | {"vocab_size": 300, "max_position_embeddings": 64, "eos_token_id": 2, "pad_token_id": 1}
    config = getattr(hf, f"{kind}Config")(text_config=text, vision_config=media.LAYERS | {"image_size": 32})
    model, tokenizer = getattr(hf, f"{kind}Model")(config), language_models.tokenizer()
    tokenizer.pad_token, sides = "</s>", {"height": 32, "width": 32}
    processor = getattr(hf, f"{kind}ImageProcessorPil")(size=sides, crop_size=sides)
    ours, theirs = both(tmp_path, "zero-shot-image-classification", model, processor, tokenizer=tokenizer)
    labels = ["the sky", "a street in the rain", "blue"]
    assert_same(ours(image=PHOTO, candidate_labels=labels)["labels"], theirs(PHOTO, candidate_labels=labels))


def test_a_model_that_takes_any_size_gets_its_processors(tmp_path, detectors, segmenters):
    def sizes(model, **shapes):
        (subject,) = models.resolve(model, shapes=shapes)
        return subject.kwargs["pixel_values"].shape[2:], sorted(subject.dynamic_shapes["pixel_values"])

    cropping = hf.BitImageProcessorPil(size={"shortest_edge": 32}, crop_size=28)
    dinov2 = media.saved(tmp_path / "dino", hf.Dinov2Model(hf.Dinov2Config(image_size=56, **media.LAYERS)), cropping)
    vit = media.saved(tmp_path / "vit", hf.ViTModel(hf.ViTConfig(image_size=32, **media.LAYERS)), cropping)
    assert sizes(detectors[1].model)[1] == [0, 2, 3] and sizes(segmenters[1].model) == ((64, 96), [0])
    assert sizes(dinov2) == ((28, 28), [0]) and sizes(vit) == ((32, 32), [0])
    assert sizes(detectors[1].model, pixel_values=[1, 3, 80, 48]) == ((80, 48), [])


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (ImportError(hf.utils.import_utils.TIMM_IMPORT_ERROR.format("It")), "needs timm, .* Run: pip install timm$"),
        (ImportError(hf.utils.import_utils.SKLEARN_IMPORT_ERROR.format("It")), "pip install scikit-learn$"),
        (ImportError("It requires einops, addict. Run `pip install einops addict`"), "pip install einops addict$"),
        (ModuleNotFoundError("No module named 'natten'", name="natten"), "needs natten"),
    ],
)
def test_a_missing_package_is_named(tmp_path, monkeypatch, error, words):
    def fail(*_, **__):
        raise error

    hf.ViTConfig().save_pretrained(tmp_path)
    monkeypatch.setattr(hf.AutoConfig, "from_pretrained", fail)
    with pytest.raises(anychip.CompileError, match=words):
        hub.load(str(tmp_path), remote_code=False)
