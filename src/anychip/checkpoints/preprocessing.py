"""A model folder's preprocessing and pooling settings, as plain values that two folders can be compared by."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anychip.checkpoints.configs import flattened
from anychip.checkpoints.reading import read_settings
from anychip.support.checksums import checksum

TOKENIZER_DIGEST, MODULES = "tokenizer.json", "sentence-transformers' modules"
SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_DIGESTED = (TOKENIZER_DIGEST, *SENTENCEPIECE)
_CONTROL = ("split_special_tokens", "sanitize_control_tokens")
SPLITTING = ("do_lower_case", "strip_accents", "add_prefix_space", "add_bos_token", "add_eos_token", *_CONTROL)
SCORES = "the function of its scores"
_UNLESS_GIVEN = {"truncation_side": "right", **dict.fromkeys(_CONTROL, False)}
_TIMM = ("mean", "std", "crop_pct", "crop_mode", "interpolation", "input_size")
_IMAGE_NOTES = re.compile(r"_.*|.*_(type|class)|do_convert_(rgb|annotations)")
_FITTING = ("model_max_length", "padding_side", "truncation_side", "pad_token")


def settings(folder: Path, image_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A folder's preprocessing settings, by file and name. A folder with none of these files gives nothing."""
    found: dict[str, Any] = {
        name: checksum(path.read_bytes()) for name in _DIGESTED if (path := folder / name).is_file()
    }
    if tokenizer := read_settings(folder / "tokenizer_config.json"):
        tokenizer = _UNLESS_GIVEN | tokenizer
        found |= {name: token_text(tokenizer[name]) for name in (*SPLITTING, *_FITTING) if name in tokenizer}
    image = read_settings(folder / "processor_config.json").get("image_processor")
    if image := read_settings(folder / "preprocessor_config.json") or image:
        found |= _of_images(image, image_defaults)
    if config := read_settings(folder / "config.json"):
        found[SCORES] = _activation(folder, config)
    timm = config.get("pretrained_cfg") or {}
    found |= {f"timm's {name}": timm[name] for name in _TIMM if name in timm}
    return found | _of_sentences(folder)


def token_text(token: Any) -> Any:
    """A special token's text. Older files give a special token as an object."""
    return token.get("content") if isinstance(token, Mapping) else token


def _of_images(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    found = {**defaults, **given}
    for name, value in found.items():
        if name.startswith("do_"):
            found[name] = bool(value)
        elif isinstance(value, Mapping):
            found[name] = {side: size for side, size in value.items() if size}
        elif isinstance(value, int) and isinstance(usual := defaults.get(name), Mapping):  # a size, in older files
            found[name] = {side: given.get("max_size", usual[side]) if "longest" in side else value for side in usual}
    if kind := given.get("image_processor_type") or given.get("feature_extractor_type"):
        found["kind"] = re.sub("(ImageProcessor|FeatureExtractor).*", "", kind)
    return {
        f"the image processor's {name}": json.loads(text)[name]
        for name, value in found.items()
        if not _IMAGE_NOTES.fullmatch(name) and "/" not in (text := json.dumps({name: value}))
    }


def _activation(folder: Path, config: Mapping[str, Any]) -> str | None:
    """A CrossEncoder's. For another model it is `None`."""
    whole, own = read_settings(folder / "config_sentence_transformers.json"), config.get("sentence_transformers") or {}
    path = whole.get("activation_fn") or own.get("activation_fn") or config.get("sbert_ce_default_activation_function")
    if path:
        return str(path).rpartition(".")[2]
    return "the default" if own or whole.get("model_type") == "CrossEncoder" else None


def _of_sentences(folder: Path) -> dict[str, Any]:
    if not (steps := read_settings(folder / "modules.json", list)):
        return {}
    paths = {str(step.get("type")).rpartition(".")[2]: str(step.get("path")) for step in steps}
    encoder = read_settings(folder / "sentence_bert_config.json")
    whole = read_settings(folder / "config_sentence_transformers.json")
    pooling = flattened(read_settings(folder / paths["Pooling"] / "config.json")) if "Pooling" in paths else {}
    modes = [name.removeprefix("pooling_mode_") for name, on in pooling.items() if on is True and "mode" in name]
    found = {
        "modules": [str(step.get("type")).rpartition(".")[2] for step in steps],
        "pooling": str(pooling.get("pooling_mode") or " and ".join(modes)).removesuffix("s").removesuffix("_token"),
        "include_prompt": pooling.get("include_prompt", True),
        "do_lower_case": bool(encoder.get("do_lower_case")),
        "prompts": {name: prompt for name, prompt in (whole.get("prompts") or {}).items() if prompt},
        "default_prompt_name": whole.get("default_prompt_name"),
        "max_seq_length": encoder.get("max_seq_length"),
        "similarity_fn_name": whole.get("similarity_fn_name") or "cosine",
        "truncate_dim": whole.get("truncate_dim"),
    }
    dense = (folder / str(step.get("path")) for step in steps if str(step.get("type")).endswith(".Dense"))
    for number, config in enumerate(read_settings(path / "config.json") for path in dense):
        activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        found[f"Dense module {number + 1}"] = [config.get("out_features"), activation, bool(config.get("use_residual"))]
    return {f"sentence-transformers' {name}": value for name, value in found.items()}
