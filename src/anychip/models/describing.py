"""What a file needs to know about a Hugging Face model to take an image, and to put its outputs into words."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from anychip.artifact import codec
from anychip.errors import CompileError
from anychip.frontend.subject import Subject
from anychip.images import ImageSteps
from anychip.models import is_transformers, preprocessing
from anychip.progress import log

_TASKS = {
    "ForSequenceClassification": "classify",
    "ForImageClassification": "classify",
    "ForImageClassificationWithTeacher": "classify",
    "ForTokenClassification": "tag",
    "ForMaskedLM": "fill",
    "ForCausalLM": "continue",
    "LMHeadModel": "continue",
}


def for_answers(subject: Subject, tokenizer: Any) -> dict[str, str]:
    """What its logits stand for."""
    config = getattr(subject.model, "config", None)
    kinds = [type(subject.model).__name__] if is_transformers(subject.model) else getattr(config, "architectures", None)
    task = next((task for kind in kinds or () for ending, task in _TASKS.items() if str(kind).endswith(ending)), None)
    if task == "fill":
        return {"task": task, "mask": str(getattr(tokenizer, "mask_token", None) or "")}
    if task not in ("classify", "tag"):
        return {"task": task} if task else {}
    names = {int(number): str(name) for number, name in (getattr(config, "id2label", None) or {}).items()}
    problem = getattr(config, "problem_type", None)
    scores = "raw" if problem == "regression" else "sigmoid" if problem == "multi_label_classification" else "softmax"
    return {"task": task, "scores": scores, "labels": json.dumps(names, ensure_ascii=False)}


def for_images(subject: Subject) -> dict[str, str]:
    """The steps of its image processor, if ours give the same pixels."""
    from PIL import Image

    try:
        if (processor := preprocessing.image_processor(subject)) is None:
            return {}
        steps, rows = _steps(processor), np.random.default_rng(0).integers(256, size=(13, 19, 3), dtype=np.uint8)
        for size in ((517, 333), (120, 201)):
            image = Image.fromarray(rows).resize(size, Image.Resampling.BICUBIC)
            ours, theirs = steps.apply(image), processor(image, return_tensors="np")["pixel_values"][0]
            # Pillow and torchvision round a resized pixel differently.
            if ours.shape != theirs.shape or np.abs(ours - theirs).max() > 2.5 * steps.scale / min(steps.deviation):
                raise CompileError(f"{type(processor).__name__} does more than resize, crop and scale.")
    except Exception as error:  # each processor has settings of its own
        log.info("The file will take pixel values, but not images. %s", str(error).partition("\n")[0])
        return {}
    return {"image": codec.encode(steps).decode()}


def _steps(processor: Any) -> ImageSteps:
    def setting(name: str) -> Any:
        return getattr(processor, name, None)

    def sides(size: Any) -> tuple[int, ...]:
        return tuple(size[key] for key in ("height", "width", "shortest_edge") if size.get(key))

    steps = ImageSteps(
        sides(setting("size")) if setting("do_resize") else None,
        int(2 if setting("resample") is None else setting("resample")),
        sides(setting("crop_size")) if setting("do_center_crop") else None,
        float(setting("rescale_factor")) if setting("do_rescale") else 1.0,
    )
    if setting("crop_pct") and steps.size and len(steps.size) == 1:  # ConvNeXt's, which ResNet shares
        square = steps.size * 2
        wider = (int(steps.size[0] / setting("crop_pct")),)
        steps = replace(steps, size=wider, crop=square) if square[0] < 384 else replace(steps, size=square)
    if not setting("do_normalize"):
        return steps
    mean, deviation = (tuple(np.atleast_1d(setting(name)).tolist()) for name in ("image_mean", "image_std"))
    return replace(steps, mean=mean, deviation=deviation)
