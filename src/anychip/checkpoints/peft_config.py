"""peft's adapter_config.json: the modules that an adapter changes, and the rank and the scale of each."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from anychip.errors import WeightsError

T = TypeVar("T")
_Rank = Annotated[int, Meta(ge=1)]
# These record where it came from, are for training, or count only with a setting that is refused.
_IDLE = {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"}
_IDLE |= {"lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "ensure_weight_tying"}
_IDLE |= {"loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"}
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"),
    "bias": ("none", None),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
_MEANINGS = {
    "task_type": "a model that does not generate",
    "bias": "trained biases",
    "lora_bias": "trained biases",
    "init_lora_weights": "an initialisation that may change the base model's weights",
    "use_dora": "DoRA",
    "alora_invocation_tokens": "aLoRA",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "terms on parameters, such as those of experts",
    "layer_replication": "replicated layers",
}


class LoraConfig(Struct, frozen=True):
    """The settings that decide a plain LoRA adapter's results, with peft's defaults."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, _Rank] | None = field(default_factory=dict)
    alpha_pattern: dict[str, float] | None = field(default_factory=dict)
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "LoraConfig":
        """Raises `WeightsError` for any other setting that may change the results, known or not."""
        if (method := settings.get("peft_type")) != "LORA":
            raise WeightsError(f"Its config has peft_type={method!r:.60}, and only 'LORA' is supported.")
        for name, value in settings.items():
            if name == "peft_type" or name in _IDLE or name in LoraConfig.__struct_fields__:
                continue
            if not (value in _ALLOWED[name] if name in _ALLOWED else value is False or value in (None, [], {})):
                meaning = f"stands for {_MEANINGS[name]}" if name in _MEANINGS else "may change its results"
                raise WeightsError(f"Its config has {name}={value!r:.60}, which {meaning}. That is not supported.")
        try:
            return msgspec.convert(settings, LoraConfig)
        except msgspec.ValidationError as error:
            raise WeightsError(f"Its config is not valid: {error}.") from None

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether peft would give the module a term. Without `target_modules`, it chooses by the model's type."""
        wanted, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _names(self.exclude_modules, module):
            return False
        if isinstance(wanted, str):
            return wanted.lower() == "all-linear" or _names(wanted, module)
        if wanted and not _names(wanted, module):
            return False
        if layers in (None, []) or module in (wanted or ()):
            return True
        lists = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        patterns = [rf"(?:.*?\.)??{name}" for name in lists or () if name] or [r".*?\.[^.]*"]
        found = next(filter(None, (_match(rf"{each}\.(?P<layer>\d+)\..*", module) for each in patterns)), None)
        return found is not None and int(found["layer"]) in (layers if isinstance(layers, list) else [layers])


def _names(given: str | list[str], module: str) -> bool:
    """A string is a regular expression, and a list has the ends of names."""
    return (
        bool(_match(given, module)) if isinstance(given, str) else f".{module}".endswith(tuple(f".{x}" for x in given))
    )


def _by_pattern(values: Mapping[str, T] | None, module: str, default: T) -> T:
    return next((value for key, value in (values or {}).items() if _match(rf"(.*\.)?({key})", module)), default)


def _match(pattern: str, module: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, module)
    except re.error as error:
        raise WeightsError(f"Its config has a pattern that is not valid, {pattern!r:.80}: {error}.") from None
