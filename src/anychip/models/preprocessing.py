"""The tokenizer and the image processor that belong to a Hugging Face model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anychip.dtypes import Array
from anychip.errors import CompileError, InputError
from anychip.frontend.subject import Subject
from anychip.images import read_image
from anychip.program import Signature
from anychip.progress import log

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.txt", "vocab.json", "spiece.model")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_DEFAULTS: tuple[str, ...] = (
    "eos_token_id",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "max_new_tokens",
)
_DEFAULTS += ("stop_strings",)
# Settings that would change the tokens, each with the value at which it does not.
_UNUSED = {
    **dict.fromkeys(
        ("min_p", "min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0
    ),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), 0),
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
}


def _home(subject: Subject) -> str:
    return str(getattr(subject.model, "name_or_path", ""))


def _may_have(subject: Subject, files: Sequence[str]) -> bool:
    home = _home(subject)
    return bool(home) and (not Path(home).is_dir() or any(Path(home, name).exists() for name in files))


def auto_tokenizer(subject: Subject) -> Any:
    if not _may_have(subject, _TOKENIZER_FILES):  # from a config alone, transformers makes an empty vocabulary
        return None
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(_home(subject), trust_remote_code=False)
    except Exception:
        return None


def tokenizer(subject: Subject) -> Any:
    """A `tokenizers.Tokenizer`, or `None` if the model came without one."""
    return getattr(auto_tokenizer(subject), "backend_tokenizer", None)


def for_generation(subject: Subject) -> dict[str, Any]:
    """The fields of a `Generation` that describe the model."""
    model: Any = subject.model
    whole, config = auto_tokenizer(subject), getattr(model, "generation_config", None)
    template, special = getattr(whole, "chat_template", None), getattr(whole, "special_tokens_map", {})
    if unused := [name for name, idle in _UNUSED.items() if (getattr(config, name, None) or idle) != idle]:
        log.warning("The generation config of %s sets %s, which anychip does not use.", subject.name, ", ".join(unused))
    return {
        "defaults": {name: value for name in _DEFAULTS if (value := getattr(config, name, None)) is not None},
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": {name: token for name, token in special.items() if isinstance(token, str)},
    }


def for_texts(subject: Subject, whole: Any) -> dict[str, str]:
    """The most tokens that the model takes, if that is known, and whether it tells the texts of a pair apart."""
    config = getattr(subject.model, "config", None)
    limits = getattr(config, "max_position_embeddings", None), getattr(whole, "model_max_length", None)
    known = [limit for limit in limits if isinstance(limit, int) and 0 < limit < 2**31]
    notes = {"token_types": "true"} if "token_type_ids" in getattr(whole, "model_input_names", ()) else {}
    return notes | {"longest": str(min(known))} if known else notes


def for_embedding(subject: Subject) -> dict[str, str]:
    """What sentence-transformers does around the model."""
    notes, steps = {}, _read_json(subject, "modules.json") or []
    if steps and (length := (_read_json(subject, "sentence_bert_config.json") or {}).get("max_seq_length")):
        notes["truncate"] = str(int(length))
    kinds = {step["type"].rpartition(".")[2]: step["path"] for step in steps}
    if others := kinds.keys() - {"Transformer", "Pooling", "Normalize"}:
        return notes | {"pooling": f"a {min(others)} module"}
    if "Normalize" in kinds:
        notes["normalize"] = "true"
    if settings := "Pooling" in kinds and _read_json(subject, f"{kinds['Pooling']}/config.json"):
        modes = [name.removeprefix("pooling_mode_") for name, on in settings.items() if on is True and "mode" in name]
        mode = str(settings.get("pooling_mode") or " and ".join(modes))
        notes["pooling"] = mode.removesuffix("s").removesuffix("token").removesuffix("_") if mode != "cls" else mode
    return notes


def _read_json(subject: Subject, name: str) -> Any:
    from transformers.utils import cached_file

    try:
        return json.loads(Path(cached_file(_home(subject), name)).read_bytes()) if _home(subject) else None
    except (OSError, ValueError, TypeError):
        return None


def pixels(subject: Subject, files: Sequence[Path], signature: Signature) -> dict[str, Array]:
    """The images as the model's first input, by its own processor, or else scaled as for ImageNet."""
    from PIL import Image

    spec, images = signature.inputs[0], []
    if len(spec.shape) != 4 or spec.shape[1] not in (1, 3):
        raise CompileError(f"Images are for a model that takes [batch, 3, height, width], not {spec.name}: {spec}.")
    process = image_processor(subject)
    height, width = (size if isinstance(size, int) else 224 for size in spec.shape[2:])
    for file in files:
        try:
            image = read_image(file, "RGB" if spec.shape[1] == 3 else "L")
        except InputError as error:
            raise CompileError(f"{error} Remove it from the folder.") from error
        planes = process(image, return_tensors="np")["pixel_values"][0] if process else _as_for_imagenet(image)
        if planes.shape[1:] != (height, width):
            resized = (Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in planes)
            planes = np.stack([np.asarray(plane) for plane in resized])
        images.append(planes)
    return {spec.name: np.stack(images)}


def image_processor(subject: Subject) -> Any:
    if not _may_have(subject, _PROCESSOR_FILES):
        return None
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(_home(subject), trust_remote_code=False)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise CompileError(
            f"Cannot load the image processor of {subject.name}: {reason}\nCalibrate on an .npz file."
        ) from error


def _as_for_imagenet(image: Any) -> Array:
    planes = np.atleast_3d(np.asarray(image, np.float32) / 255)
    if planes.shape[2] == 3:
        planes = ((planes - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
    return np.moveaxis(planes, 2, 0)
