"""The task, the labels and the image transform of a Hugging Face model, as a file keeps them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from anychip.artifact.metadata import LABELLED, Head
from anychip.checkpoints import configs
from anychip.core.records import replace
from anychip.frontend.subject import Subject
from anychip.models.huggingface import is_transformers
from anychip.models.huggingface.sentence_transformers import SentenceTransformerConfig
from anychip.preprocessing.images import ImageTransform

_TASKS = {
    "ForSequenceClassification": "classify",
    "ForImageClassification": "classify",
    "ForImageClassificationWithTeacher": "classify",
    "ForAudioClassification": "classify",
    "ForObjectDetection": "detect",
    "Segmentation": "segment",
    "ForTokenClassification": "tag",
    "ForMaskedLM": "fill",
    "ForCausalLM": "continue",
    "LMHeadModel": "continue",
}


def head(subject: Subject, tokenizer: Any, sentences: SentenceTransformerConfig, asked: str | None = None) -> Head:
    """`asked` is the task that the user gave the compile."""
    config = getattr(subject.model, "config", None)
    kinds = [type(subject.model).__name__] if is_transformers(subject.model) else getattr(config, "architectures", None)
    task = next((task for kind in kinds or () for ending, task in _TASKS.items() if str(kind).endswith(ending)), None)
    if task is None and hasattr(subject.model, "logit_bias"):  # SigLIP's
        return Head(activation="sigmoid")
    if task == "fill":
        return Head(task, mask_token=str(getattr(tokenizer, "mask_token", None) or ""))
    if any(str(kind).endswith(("ForQuestionAnswering", "ForQuestionAnsweringSimple")) for kind in kinds or ()):
        return Head(context_first=getattr(tokenizer, "padding_side", None) == "left")
    if task is None and getattr(config, "is_encoder_decoder", False) and "input_ids" in subject.kwargs:
        return Head(task_specific_params=getattr(config, "task_specific_params", None) or {}, default_task=asked)
    if task not in LABELLED:
        return Head(task)
    names = {int(number): str(name) for number, name in (getattr(config, "id2label", None) or {}).items()}
    own = sentences.activation(config) if task == "classify" else None
    return Head(task, names, own or configs.activation(getattr(config, "problem_type", None)))


def image_steps(processor: Any, mode: str) -> ImageTransform:
    """The usual settings of an image processor. Whether it does no more than that is for the probes to find."""
    if hasattr(processor, "data_config"):
        return _timm_steps(processor.data_config, mode)

    def setting(name: str) -> Any:
        return getattr(processor, name, None)

    def sides(size: Any) -> tuple[int, ...]:
        return tuple(size[key] for key in ("height", "width", "shortest_edge") if size and size.get(key))

    steps = ImageTransform(
        sides(setting("size")) if setting("do_resize") else None,
        int(2 if setting("resample") is None else setting("resample")),
        sides(setting("crop_size")) if setting("do_center_crop") else None,
        float(setting("rescale_factor")) if setting("do_rescale") else 1.0,
        longest_edge=(setting("size") or {}).get("longest_edge"),
        mode=mode,
        size_divisor=setting("size_divisor") or 1,
        flip_channels=bool(setting("do_flip_channel_order")),
    )
    if type(processor).__name__.startswith("Yolos") and steps.size and len(steps.size) == 1:  # no setting says so
        steps = replace(steps, size_divisor=16, round_down=True)
    if setting("crop_pct") and steps.size and len(steps.size) == 1:  # ConvNeXt's, which ResNet shares
        square = steps.size * 2
        wider = (int(steps.size[0] / setting("crop_pct")),)
        steps = replace(steps, size=wider, crop=square) if square[0] < 384 else replace(steps, size=square)
    if not setting("do_normalize"):
        return steps
    mean, deviation = (tuple(np.atleast_1d(setting(name)).tolist()) for name in ("image_mean", "image_std"))
    return replace(steps, mean=mean, deviation=deviation)


def _timm_steps(config: Mapping[str, Any], mode: str) -> ImageTransform:
    from PIL import Image

    crop = tuple(config["input_size"][1:])
    size = tuple(int(side / config["crop_pct"]) for side in crop)
    return ImageTransform(
        size if config["crop_mode"] == "squash" else size[:1],
        int(Image.Resampling[config["interpolation"].upper()]),
        crop,
        1 / 255,
        tuple(config["mean"]),
        tuple(config["std"]),
        mode=mode,
        round_crop=True,
    )
