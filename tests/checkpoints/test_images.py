"""Real vision models give the answers of transformers' pipelines, and of timm, for a real photo.

They need the `bench` extra, for timm and for the photo that matplotlib ships.
"""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from helpers.on_demand import targets_for
from PIL import ExifTags, Image

import anychip

pytestmark = pytest.mark.timm


@pytest.fixture(scope="module")
def photo():
    with Image.open(Path(find_spec("matplotlib").origin).parent / "mpl-data/sample_data/grace_hopper.jpg") as image:
        return image.convert("RGB")


def pipeline(name, request, device):
    return anychip.Pipeline(anychip.load(anychip.compile(name, targets=targets_for(request.config, [device])), device))


def test_detr_finds_transformers_boxes(request, device, photo):
    name = "facebook/detr-resnet-50"
    ours = pipeline(name, request, device)
    theirs = hf.pipeline("object-detection", name, image_processor=hf.DetrImageProcessorPil.from_pretrained(name))
    for image in (photo, photo.crop((0, 50, 512, 300))):
        found, expected = ours(image=image)["boxes"], theirs(image)
        assert found == [each | {"score": pytest.approx(each["score"], abs=1e-3)} for each in expected]
        assert "person" in [each["label"] for each in found]


def test_a_timm_id_has_timms_labels_for_a_photo_however_it_is_saved(request, device, photo, tmp_path):
    import timm

    ours = pipeline(name := "timm/resnet18.a1_in1k", request, device)
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform, names = (
        timm.data.create_transform(**timm.data.resolve_model_data_config(model)),
        timm.data.ImageNetInfo(),
    )
    with torch.no_grad():
        scores, numbers = model(transform(photo)[None])[0].softmax(0).topk(5)
    labels = [names.index_to_description(number, detailed=False) for number in numbers.tolist()]
    expected = [
        {"label": label, "score": pytest.approx(x, abs=1e-4)} for label, x in zip(labels, scores.tolist(), strict=True)
    ]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    photo.rotate(-90, expand=True).save(tmp_path / "turned.png", exif=exif)
    photo.convert("RGBA").save(tmp_path / "alpha.webp", lossless=True)
    photo.convert("CMYK").save(tmp_path / "cmyk.tiff")
    assert [each["labels"] for each in ours(image=[photo, *tmp_path.iterdir()])] == [expected] * 4
    photo.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=95)
    photo.quantize().save(tmp_path / "palette.gif")
    Image.fromarray(np.asarray(photo.convert("L"), np.uint16) * 257).save(tmp_path / "deep.png")
    for file in ("cmyk.jpg", "palette.gif", "deep.png"):
        assert labels[0] in [each["label"] for each in ours(image=tmp_path / file)["labels"]], file
