"""Compare a folder's config.json with the config that a model was compiled with, without transformers."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anychip.artifact.provenance import Config

QUANTIZED, MODELOPT = ("quantization_config", "compression_config"), "hf_quant_config.json"
# Notes, names for the outputs, and settings for training, for generating, and for how the same result is computed.
# A token_dropout scales activations in eval mode too.
_IDLE = re.compile(
    r"_.*|transformers_version|architectures|auto_map|(torch_)?dtype|use_bfloat16|torchscript|tf_legacy_loss|return_dict.*"
    r"|output_(attentions|hidden_states|past|scores|router_logits)|use_cache|attn_implementation|pretraining_tp"
    r"|chunk_size_feed_forward|tokenizer_class|transformers_weights|cache_implementation"
    r"|id2label|label2id|label_names|label_descriptions|num_labels|problem_type|sentence_transformers|sbert_ce_.*"
    r"|finetuning_task|task_specific_params|pretrained_cfg|gradient_checkpointing|init(ializer)?_.*|.*_init_(std|value)"
    r"|(?!.*token_dropout).*dropout.*|.*pdrop|.*layerdrop|(.*_)?drop_(path_)?rate|(.*_)?loss_.*|.*_cost|mask_(time|feature)_.*"
    r"|apply_spec_augment|(max|min)_(length|new_tokens)|do_sample|top_p|num_beams|.*_penalty"
    r"|early_stopping|no_repeat_ngram_size|forced_.*|.*suppress_tokens"
)
# Shapes tell these, so an older config may leave them out.
_SHOWN_BY_SHAPES = ("head_dim", "num_key_value_heads")
_CLASSIFIER = re.compile(r"For(SequenceClassification|TokenClassification|MultipleChoice)$")
_ABSENT = object()


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings by their paths, without those that cannot change an answer."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if _IDLE.fullmatch(str(name)):
            continue
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{name}.")
        elif not _has_path(value):
            flat[f"{prefix}{name}"] = value
    return flat


def _has_path(value: Any) -> bool:
    """Whether a setting holds an absolute path. Where a file was is no part of a model."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_path, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and (value.startswith("/") or os.path.isabs(value))  # Windows reads Linux's too


def differences(config: Config, other: Mapping[str, Any]) -> list[str]:
    """Each setting of a config.json that would change the answer, in words."""
    theirs = flattened(other)
    found = list(_differences(config, config.settings, _respelled(theirs, config)))
    if found and config.saved is not None:
        return min(found, list(_differences(config, config.saved, theirs)), key=len)
    return found


def activation(problem_type: str | None) -> str:
    """The function from a classifier's logits to its scores."""
    return {"regression": "raw", "multi_label_classification": "sigmoid"}.get(problem_type or "", "softmax")


def other_head(compiled: str, architectures: Sequence[str] | None) -> bool:
    """Whether a checkpoint is of another head, where two have the same tensors, and mean different things."""
    ours = _CLASSIFIER.search(compiled)
    theirs = [found[1] for name in architectures or () if (found := _CLASSIFIER.search(str(name)))]
    return bool(ours and theirs and ours[1] not in theirs)


def _differences(config: Config, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    for path in sorted(ours.keys() | theirs.keys()):
        name = path.rpartition(".")[2]
        declared = path in config.defaults
        if name in config.idle or not config.reads(path):
            continue
        effective = config.settings.get(path)
        given = theirs.get(path, _ABSENT)
        if given is _ABSENT:
            same = ours.get(path) is None and not declared
            same |= effective is not None and name in _SHOWN_BY_SHAPES
            same |= path in config.settings and config.defaults.get(path, _ABSENT) == effective
            same |= name == "layer_types" and {*(effective or ())} <= {"full_attention"}
        else:
            same = given == ours.get(path, effective) or (given is None and name in _SHOWN_BY_SHAPES)
        if not same:
            there = "left out" if given is _ABSENT else f"{given!r:.60}"
            yield f"{path} is {there}, and was {ours.get(path, effective)!r:.60}"


def _respelled(flat: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """The settings, with those of transformers 4 under today's names."""
    respelled = {}
    for path, value in flat.items():
        new = re.sub(r"(^|\.)rope_scaling(?=\.|$)", r"\1rope_parameters", path)
        moved = re.sub(r"(^|\.)(rope_theta|partial_rotary_factor)$", r"\1rope_parameters.\2", new)
        if moved in config.settings and moved not in flat:
            respelled[moved] = value
            if path not in config.settings:
                continue
        if new.endswith("rope_parameters.type"):
            respelled.setdefault(new.removesuffix("type") + "rope_type", value)
        elif value is not None or not new.endswith("rope_parameters"):
            respelled[new] = value
    if flat.get("use_sliding_window") is False:
        respelled["sliding_window"] = config.settings.get("sliding_window")
    return respelled
