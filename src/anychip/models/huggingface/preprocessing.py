"""The tokenizer and the image processor that belong to a Hugging Face model."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from anychip.core.dtypes import Array
from anychip.core.program import Signature
from anychip.errors import CompileError, InputError, RefusalError
from anychip.frontend.subject import Subject
from anychip.models.huggingface import repository
from anychip.models.huggingface.sentence_transformers import SentenceTransformerConfig
from anychip.preprocessing.images import read_image
from anychip.preprocessing.tokenizer import TextSettings, Tokenizer

_SPEECH = ["lang_to_id", "task_to_id", "no_timestamps_token_id", "forced_decoder_ids", "is_multilingual"]
_SPEECH += ["language", "task", "return_timestamps", "max_initial_timestamp_index", "prev_sot_token_id"]
_BOOKKEEPING = ("_", "transformers_version", "output_", "use_cache", "bos_token_id", "pad_token_id")


class UnsupportedError(CompileError):
    """A tokenizer or an image processor is whole, but a file cannot hold it. The message names no path."""


def auto_tokenizer(subject: Subject, sentences: SentenceTransformerConfig) -> Any:
    """transformers' tokenizer, as sentence-transformers would set it up, or `None` if the model came without one."""
    home = repository.of(subject.model)
    if home is None or (folder := home.tokenizer_folder()) is None:
        return None
    import transformers

    try:
        arguments = sentences.tokenizer_arguments()
        whole = transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=False, **arguments)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UnsupportedError("its tokenizer is Python code of its own, which a file cannot hold") from error
        if isinstance(error, ImportError):
            raise UnsupportedError(
                f"its tokenizer needs a package that was missing ({first_sentence(error)})"
            ) from error
        raise RefusalError(f"Cannot read the tokenizer of {subject.name}: {first_sentence(error)}.") from error
    if getattr(whole, "backend_tokenizer", None) is None:
        raise UnsupportedError(f"its {type(whole).__name__} is written in Python, which a file cannot hold")
    if sentences.transformer.get("do_lower_case"):
        _lower_case(whole.backend_tokenizer)
    with suppress(Exception):  # the probes tell why
        whole("")  # some set the tokens around a text only when they are called
    return whole


def _lower_case(backend: Any) -> None:
    from tokenizers import normalizers

    if '"type":"Lowercase"' not in (backend.normalizer.__getstate__().decode() if backend.normalizer else ""):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])


def tokenizer(subject: Subject) -> Tokenizer | None:
    """The one that the file will hold, or `None` if the model came without one."""
    sentences = SentenceTransformerConfig.read(repository.of(subject.model))
    try:
        whole = auto_tokenizer(subject, sentences)
        if cause := sentences.refusal():
            raise UnsupportedError(cause)
    except UnsupportedError as error:
        raise RefusalError(f"{subject.name} takes no texts: {error}. Calibrate on example inputs.") from error
    return None if whole is None else Tokenizer(whole.backend_tokenizer, text_settings(subject, whole, sentences))


def text_settings(subject: Subject, whole: Any, sentences: SentenceTransformerConfig) -> TextSettings:
    """The model's settings for texts. `whole` is transformers' tokenizer, or `None`."""
    config, room = getattr(subject.model, "config", None), positions(subject.model)
    if whole is None:
        return TextSettings(room)
    own, truncate = _limit(whole.model_max_length), None
    if "model_max_length" in sentences.tokenizer_arguments():  # the model itself takes more
        own, truncate = None if room else own, own
    templates = chat_templates(whole)
    sanitized = templates.values() if getattr(whole, "sanitize_control_tokens", False) else ()
    return TextSettings(
        max_length=min(filter(None, (room, own)), default=None),
        max_seq_length=truncate,
        truncation_side=whole.truncation_side,
        padding_side=whole.padding_side,
        pad_id=whole.pad_token_id,
        pad_type_id=whole.pad_token_type_id,
        mask_padding="attention_mask" in whole.model_input_names,
        unnumbered_id=first - 1 if (first := first_position(subject.model)) else None,
        token_types="token_type_ids" in whole.model_input_names,
        split_special_tokens=bool(whole.split_special_tokens),
        clean_up_spaces=_cleans_up_spaces(whole),
        empty_pairs=sentences.activation(config) is not None,
        prompts=sentences.prompts,
        default_prompt_name=sentences.whole.get("default_prompt_name"),
        chat_templates={name: source for name, source in templates.items() if name != "default"},
        control_tokens=tuple(sorted({token for source in sanitized for token in whole._get_control_tokens(source)})),
    )


def _cleans_up_spaces(whole: Any) -> bool:
    """Whether decoding cleans up spaces.

    transformers leaves the text of a BPE tokenizer as it is, unless a second setting insists.
    """
    insists = getattr(whole, "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", False)
    is_bpe = type(whole.backend_tokenizer.model).__name__ == "BPE"
    return bool(whole.clean_up_tokenization_spaces and (insists or not is_bpe))


def _limit(value: Any) -> int | None:
    """A length limit, or `None`. No limit may be written as -1, or as a huge number."""
    return int(value) if isinstance(value, int | float) and 0 < value < 2**31 else None


def positions(model: Any) -> int | None:
    """The tokens that a model has positions for. RoBERTa and its kin count from after the padding id."""
    return (count := _rows(model)) and count - first_position(model)


def first_position(model: Any) -> int:
    """The position of a text's first token."""
    for module in model.modules() if hasattr(model, "modules") else ():
        table: Any = getattr(module, "position_embeddings", None)
        if isinstance(getattr(table, "padding_idx", None), int) and getattr(table, "num_embeddings", None) == _rows(
            model
        ):
            return int(table.padding_idx) + 1
    return 0


def _rows(model: Any) -> int | None:
    config = getattr(model, "config", None)
    return _limit(getattr(getattr(config, "text_config", config), "max_position_embeddings", None))


def chat_templates(whole: Any) -> dict[str, str]:
    """The chat templates, by name. A model with one template calls it "default"."""
    template = getattr(whole, "chat_template", None)
    return dict(template) if isinstance(template, dict) else {"default": template} if template else {}


def special_tokens(whole: Any) -> dict[str, str]:
    """The special tokens that a chat template may name."""
    return {name: token for name, token in getattr(whole, "special_tokens_map", {}).items() if isinstance(token, str)}


def for_generation(subject: Subject) -> dict[str, Any]:
    """The fields of a `Generation` that describe the model."""
    import transformers

    whole, config = None, getattr(subject.model, "generation_config", None)
    with suppress(UnsupportedError):  # which the file notes already
        whole = auto_tokenizer(subject, SentenceTransformerConfig())
    names = [name for name in vars(transformers.GenerationConfig()) if not name.startswith(_BOOKKEEPING)]
    defaults = {name: value for name in names if (value := getattr(config, name, None)) is not None}
    languages: dict[str, str] = {}
    if hasattr(config, "no_timestamps_token_id") or hasattr(config, "lang_to_id"):
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        languages = TO_LANGUAGE_CODE
        for source in (getattr(subject.model, "config", None), config):
            defaults |= {name: value for name in _SPEECH if (value := getattr(source, name, None)) is not None}
    if isinstance(defaults.get("sequence_bias"), dict):
        defaults["sequence_bias"] = list(defaults["sequence_bias"].items())
    return {
        "defaults": json.loads(json.dumps(defaults, default=lambda value: type(value).__name__)),
        "chat_template": chat_templates(whole).get("default"),
        "response_template": getattr(whole, "response_template", None),
        "special_tokens": special_tokens(whole),
        "languages": dict(languages),
    }


def first_sentence(error: Exception) -> str:
    return re.split(r"\n|\. ", str(error).strip())[0].rstrip(".") or type(error).__name__


def pixels(subject: Subject, files: Sequence[Path], signature: Signature) -> dict[str, Array]:
    """The images as the model's first input, by its own processor, or else scaled as for ImageNet."""
    from PIL import Image

    spec, images = signature.inputs[0], []
    if len(spec.shape) != 4 or spec.shape[1] not in (1, 3):
        raise CompileError(f"Images are for a model that takes [batch, 3, height, width], not {spec.name}: {spec}.")
    try:
        process = image_processor(subject)
    except UnsupportedError as error:
        raise RefusalError(f"{subject.name} takes no images: {error}. Calibrate on an .npz file.") from error
    height, width = (size if isinstance(size, int) else 224 for size in spec.shape[2:])
    for file in files:
        try:
            image = read_image(file, "RGB" if spec.shape[1] == 3 else "L")
        except InputError as error:
            raise CompileError(f"{error} Remove it from the folder.") from error
        planes = pixel_values(process, image) if process else _as_for_imagenet(image)
        if planes.shape[1:] != (height, width):
            resized = (Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in planes)
            planes = np.stack([np.asarray(plane) for plane in resized])
        images.append(planes)
    return {spec.name: np.stack(images)}


def image_processor(subject: Subject, **options: Any) -> Any:
    """transformers' image processor, or `None` if the model came without one."""
    if (home := repository.of(subject.model)) is None:
        return None
    in_config = getattr(getattr(subject.model, "config", None), "model_type", None) == "timm_wrapper"
    if (folder := home.folder if in_config else home.processor_folder()) is None:
        return None
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    for name in ("preprocessor_config.json", "processor_config.json"):
        home.json(name)  # damage is an error, unlike a processor that transformers does not know
    try:
        return AutoImageProcessor.from_pretrained(str(folder), trust_remote_code=False, **options)
    except Exception as error:
        reason = first_sentence(error).replace(str(folder), "the folder")
        raise UnsupportedError(f"transformers cannot load its image processor ({reason})") from error


def pixel_values(processor: Any, image: Any) -> Array:
    return np.asarray(processor(image, return_tensors="pt")["pixel_values"][0])  # timm's gives nothing but tensors


def _as_for_imagenet(image: Any) -> Array:
    planes = np.atleast_3d(np.asarray(image, np.float32) / 255)
    if planes.shape[2] == 3:
        planes = ((planes - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
    return np.moveaxis(planes, 2, 0)
